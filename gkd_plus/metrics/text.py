"""Measures of generated text. Those that compare it with a reference go from 0 to 1, but for BLEU and chrF."""

import json
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unicodedata import normalize

import regex

from . import translation
from .words import NUMBER, content_words, value_of, with_plain_numbers, words

USUAL = ("exact_match", "rougeL", "rouge1", "rouge2")  # Every sample that has a reference gets them.

_NUMBER = regex.compile(NUMBER, regex.V1)
_BARE_NUMBER = regex.compile(rf"\s*\$?\s*({NUMBER})\s*\$?\s*(?:[.\u3002]|\\?%)?\s*", regex.V1)
_AFTER_HASHES = regex.compile(rf"####\s*\$?({NUMBER})", regex.V1)
_BOXED = regex.compile(r"\\boxed(\{((?:[^{}]++|(?1))*)\})")
_TEXT_IN_A_BOX = regex.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_CHOICE = regex.compile(r"\s*\(?([A-J])[.)]?\s*")
# A capital letter on its own, but not the words "A" and "I" of a sentence.
_LETTER = r"(?<![A-Za-z\d'])(?!I\b[ '\u2019][a-z]|A (?!is |or |and )[a-z])([A-J])(?![A-Za-z\d'])"
_NAMED_CHOICE = regex.compile(r"(?i:answer|choice|option)(?: is|:)[\s:*(]*([A-J])(?![A-Za-z\d])|^\W*([A-J])[.):]")
# As in "Apollo 11", "H2O" or "4 July 1776", where the number alone is not the answer.
_NAME_WITH_A_NUMBER = regex.compile(
    r"\b(?!About|Approximately|Around|Answer|Only|Total|Result|USD|EUR|GBP|So\b|Thus)\p{Lu}\p{L}*[ -]?\d"
)
_FENCED = regex.compile(r"```(?:json)?\s(.*)```", regex.S)


@cache
def _scorer() -> Any:
    """rouge-score's own tokenizer drops every letter outside a-z, which scores most languages as 0."""
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=SimpleNamespace(tokenize=words))


def _rouge_scores(prediction: str, reference: str) -> dict[str, float]:
    if not words(reference):  # Such as an emoji.
        return dict.fromkeys(("rouge1", "rouge2", "rougeL"), exact_match(prediction, reference))
    return {name: float(score.fmeasure) for name, score in _scorer().score(reference, prediction).items()}


def without_reasoning(text: str) -> str:
    """A text that is still inside its think block has no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


def reference_scores(prediction: str, reference: str) -> dict[str, float]:
    """Those that are `USUAL`."""
    return _rouge_scores(prediction, reference) | {"exact_match": exact_match(prediction, reference)}


def exact_match(prediction: str, reference: str) -> float:
    return float(normalize("NFC", prediction.strip()) == normalize("NFC", reference.strip()))


def plain_label(text: str) -> str:
    """Only what a model adds around a label is taken off, since `A+` and `A-` are two labels."""
    return " ".join(without_reasoning(text).split()).strip(" .\"'`*").casefold()


def label_match(prediction: str, reference: str) -> float:
    return float(plain_label(prediction) == plain_label(reference))


def _boxed(text: str) -> str | None:
    found = _BOXED.findall(text)
    return _TEXT_IN_A_BOX.sub(r"\1", found[-1][1]) if found else None


def final_number(text: str) -> float | None:
    """None unless the text is a bare number, or marks one with `####` or `\\boxed{}`."""
    text = with_plain_numbers(text)
    bare = _BARE_NUMBER.fullmatch(_boxed(text) or text)
    found = [bare[1]] if bare else _AFTER_HASHES.findall(text)
    return value_of(found[-1]) if found else None


def _last_number(text: str) -> float | None:
    if (marked := final_number(text)) is not None:
        return marked
    text = with_plain_numbers(text)
    found = _NUMBER.findall(_boxed(text) or text)
    return value_of(found[-1]) if found else None


def _choice(text: str) -> str | None:
    """The letter that the text gives as its answer, or else the only one that it names."""
    text = normalize("NFKC", _boxed(text) or text)
    named, letters = _NAMED_CHOICE.findall(text), set(regex.findall(_LETTER, text))
    return "".join(named[-1]) if named else letters.pop() if len(letters) == 1 else None


def _formula(text: str) -> str:
    return regex.sub(r"\s|\$|\\left|\\right|\\[,!;]|(?<=\\)[dt](?=frac)", "", _boxed(text) or text)


def answer_match(prediction: str, reference: str) -> float:
    """Whether the choices, the boxed formulas or the last numbers agree. Any other reference must be quoted."""
    boxed = _boxed(reference)
    if choice := _CHOICE.fullmatch(boxed or reference):
        return float(_choice(prediction) == choice[1] or words(prediction) == words(choice[1]))
    if boxed is not None and final_number(reference) is None:
        return float(_formula(prediction) == _formula(reference))
    is_name = len(reference.split()) <= 5 and "=" not in reference and _NAME_WITH_A_NUMBER.search(reference)
    if (not is_name or final_number(reference) is not None) and (expected := _last_number(reference)) is not None:
        return float(_last_number(prediction) == expected)
    wanted, given = (" ".join(content_words(text) or words(text)) for text in (reference, prediction))
    return float(f" {wanted} " in f" {given} ") if wanted else exact_match(prediction, reference)


def token_f1(prediction: str, reference: str) -> float:
    given, wanted = content_words(prediction), content_words(reference)
    if not wanted:  # Such as the choice "A".
        given, wanted = words(prediction), words(reference)
    if not wanted:
        return exact_match(prediction, reference)
    return 2 * (Counter(given) & Counter(wanted)).total() / (len(given) + len(wanted))


def parsed_json(text: str) -> object:
    """Alone or in a code fence. None if it is no JSON."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        return json.loads(fenced[1] if fenced else text, parse_constant=int)
    except (ValueError, RecursionError):
        return None


def valid_json(prediction: str) -> float:
    return float(isinstance(parsed_json(prediction), dict | list))


def json_match(prediction: str, reference: str) -> float:
    wanted = parsed_json(reference)
    return exact_match(prediction, reference) if wanted is None else float(parsed_json(prediction) == wanted)


def _rouge(name: str) -> Callable[[str, str], float]:
    return lambda prediction, reference: _rouge_scores(prediction, reference)[name]


COMPARISONS: dict[str, Callable[[str, str], float]] = {
    "answer_match": answer_match,
    "exact_match": exact_match,
    "json_match": json_match,
    "label_match": label_match,
    "token_f1": token_f1,
    **{name: _rouge(name) for name in ("rouge1", "rouge2", "rougeL")},
    **{name: partial(translation.row_score, name) for name in translation.NAMES},
}


def repetition(ids: list[int]) -> float:
    """The share of a completion's 4-grams that it has used before."""
    grams = [tuple(ids[i : i + 4]) for i in range(len(ids) - 3)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def behaviour(ids: list[int], stop_ids: set[int]) -> dict[str, float]:
    """What can be said of a sample without knowing the task."""
    return {"stop_rate": float(bool(ids) and ids[-1] in stop_ids), "length": len(ids), "repetition": repetition(ids)}
