"""The rows that a saved student is scored on, beside the held-out ones."""

import re
from contextlib import suppress
from importlib.resources import files

import yaml

from ...answering.questions import questions
from ...data.prepare import Rows
from ...data.sources import load_source
from ...report.stored import FORGETTING


def _opened(source: str, split: str, option: str) -> Rows:
    if (rows := load_source(source, split)) is None:
        raise ValueError(f"{source}, in `{option}`, has no split {split!r}. Set `dataset_test_split`, or name a file.")
    return rows


def named_sets(given: object, split: str) -> dict[str, Rows]:
    """From `eval_datasets`, which a flag gives as JSON."""
    with suppress(yaml.YAMLError):
        given = yaml.safe_load(given) if isinstance(given, str) else given
    if given is None:
        return {}
    if not isinstance(given, dict) or not all(isinstance(source, str) for source in given.values()):
        raise ValueError(
            f"`eval_datasets` is {given!r}. Give a name and a file for each, such as {{hard: hard.jsonl}}."
        )
    for name in map(str, given):
        if not re.fullmatch(r"\w[\w-]*", name) or name in (FORGETTING, "field"):
            raise ValueError(f"A set in `eval_datasets` cannot be named {name!r}. Use another, of letters and digits.")
    return {str(name): _opened(source, split, "eval_datasets") for name, source in given.items()}


def is_given(forgetting_check: object) -> bool:
    return str(forgetting_check).lower() not in ("none", "false", "")


def general_questions() -> list[str]:
    return (files(__package__) / "outside_prompts.txt").read_text(encoding="utf-8").splitlines()


def outside_prompts(given: object, split: str) -> list[dict[str, object]]:
    """From `forgetting_check`. They have no answers, so that the base's own stand in."""
    if not is_given(given):
        return []
    if str(given).lower() == "true":
        return [{"question": line} for line in general_questions()]
    asked = [each.turns for each in questions(_opened(str(given), split, "forgetting_check"), None, 1)]
    return [{"messages": turns} if turns[1:] else {"question": turns[0]["content"]} for turns in asked]
