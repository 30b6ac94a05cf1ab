"""A recipe's `require`: the least that each of the student's scores may be."""

import difflib
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress

import yaml

Bounds = dict[str, float]


def read_bounds(given: object) -> Bounds:
    """A flag gives them as JSON."""
    with suppress(yaml.YAMLError):
        given = yaml.safe_load(given) if isinstance(given, str) else given
    if given is None:
        return {}
    if not isinstance(given, dict) or not all(type(x) in (int, float) and math.isfinite(x) for x in given.values()):
        raise ValueError(f"`require` is {given!r}. Give a number for each metric, such as {{answer_match: 0.9}}.")
    return {str(name): bound for name, bound in given.items()}


def _meant(name: str, names: Iterable[str]) -> list[str]:
    """`NAME/*` stands for every group."""
    return [each for each in names if each == name or (name.endswith("/*") and each.startswith(name[:-1]))]


def check_bounds(bounds: Bounds, names: list[str]) -> None:
    """`names` are those that the evaluation will have."""
    for name in bounds:
        if not _meant(name, names):
            close = difflib.get_close_matches(name, names, n=1)
            raise ValueError(
                f"`require` has {name!r}, which evaluation does not measure. "
                f"{f'Did you mean `{close[0]}`? ' if close else ''}It measures: {', '.join(names)}. "
                "`eval_metrics` and `eval_group_by` add more."
            )


def missed(bounds: Bounds, means: Mapping[str, float]) -> list[str]:
    """A sentence for each score that is below its bound, or that no row has."""
    found = []
    for name, bound in bounds.items():
        names = _meant(name, means)
        found += [f"{each} is {means[each]:.4g}, and must be {bound:g}." for each in names if means[each] < bound]
        found += [] if names else [f"{name} applies to no row, and must be {bound:g}."]
    return found


def outcome(misses: list[str]) -> str:
    return (
        "\n  ".join(["The student misses what `require` asks:", *misses]) if misses else "The student meets `require`."
    )
