"""A score for each field of answers that are JSON objects."""

from collections.abc import Sequence

from .text import parsed_json, without_reasoning

PREFIX = "field."
_MOST_FIELDS = 50  # Beyond that, the keys are data and not fields.


def _object(text: str) -> dict[str, object]:
    parsed = parsed_json(without_reasoning(text))
    return parsed if isinstance(parsed, dict) else {}


def field_names(references: Sequence[str]) -> list[str]:
    names = dict.fromkeys(PREFIX + name for text in references for name in _object(text))
    return list(names) if len(names) <= _MOST_FIELDS else []


def field_scores(answer: str, reference: str) -> dict[str, float]:
    """For each field of the reference, whether the answer has it with an equal value."""
    given = _object(answer)
    return {PREFIX + name: float(name in given and given[name] == value) for name, value in _object(reference).items()}
