"""Declares an option, and checks its value."""

import math
from collections.abc import Mapping
from dataclasses import field, fields
from typing import Any, TypeVar

T = TypeVar("T")


def option(default: object, text: str) -> Any:
    return field(default=default, metadata={"help": text})


def check_choice(owner: object, name: str, choices: tuple[object, ...]) -> None:
    if getattr(owner, name) not in choices:
        raise ValueError(f"`{name}` is {getattr(owner, name)!r}. Choose one of: {', '.join(map(str, choices))}.")


def check_range(owner: object, name: str, low: float, high: float = math.inf) -> None:
    if (value := getattr(owner, name)) is not None and not (low <= value <= high and math.isfinite(value)):
        raise ValueError(
            f"`{name}` is {value}. It must be {f'at least {low}' if high == math.inf else f'from {low} to {high}'}."
        )


def refuse_first(refusals: Mapping[str, object], opening: str = "") -> None:
    """`refusals` maps each message to whether it applies."""
    for message, applies in refusals.items():
        if applies:
            raise ValueError(opening + message)


def refuse_unless_default(owner: Any, needed: str, *names: str) -> None:
    for each in fields(owner):
        if each.name in names and getattr(owner, each.name) != each.default:
            raise ValueError(f"`{each.name}` has no effect without {needed}. Add that, or leave it out.")


def each_of(value: Mapping[str, T] | T | None) -> list[T]:
    """Of an option that has one value, or one for each teacher."""
    return list(value.values()) if isinstance(value, Mapping) else [] if value is None else [value]
