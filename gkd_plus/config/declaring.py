"""Declares an option. Its checks, its help, its page in the manual and the run record all follow from that."""

import math
from collections.abc import Mapping
from dataclasses import field
from typing import Any, Literal

# What a resume makes of a changed option: it goes on with a note, is refused, or does not compare it.
OnResume = Literal["note", "refuse", "ignore"]


class About(str):
    """An option's help text, which carries the rest of its declaration. argparse would refuse other metadata."""

    low: float | None
    high: float
    choices: tuple[object, ...]
    on_resume: OnResume


def option(
    default: object,
    text: str,
    low: float | None = None,
    high: float = math.inf,
    choices: tuple[object, ...] = (),
    on_resume: OnResume = "note",
) -> Any:
    about = About(text)
    about.low, about.high, about.choices, about.on_resume = low, high, choices, on_resume
    return field(default=default, metadata={"help": about})


def declared(config: type) -> list[tuple[str, About]]:
    """The options of ours in a config. One that a subclass declares again comes once for each declaration."""
    fields = dict.fromkeys(
        each for kind in config.__mro__ for each in vars(kind).get("__dataclass_fields__", {}).values()
    )
    return [(each.name, about) for each in fields if isinstance(about := each.metadata.get("help"), About)]


def check_declared(owner: object) -> None:
    for name, about in declared(type(owner)):
        if about.low is not None:
            check_range(owner, name, about.low, about.high)
        if about.choices and (value := getattr(owner, name)) not in about.choices:
            raise ValueError(f"`{name}` is {value!r}. Choose one of: {', '.join(map(str, about.choices))}.")


def check_range(owner: object, name: str, low: float, high: float = math.inf) -> None:
    value = getattr(owner, name)
    if value is not None and not (isinstance(value, int | float) and low <= value <= high and math.isfinite(value)):
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        bounds = "a finite number" if low == -math.inf else bounds
        raise ValueError(f"`{name}` is {value!r}. It must be {bounds}.")


def refuse_first(refusals: Mapping[str, object]) -> None:
    """`refusals` maps each message to whether it applies."""
    for message, applies in refusals.items():
        if applies:
            raise ValueError(message)
