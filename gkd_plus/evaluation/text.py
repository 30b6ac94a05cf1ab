"""Measures of generated text. Those that compare it with a reference go from 0 to 1."""

import json
import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

_SIGN = r"(?:(?<![\w)])[-\u2212])?"  # The dash of "48-52" is none.
_DIGITS = rf"{_SIGN}(?:\d+(?:,\d{{3}})*(?:\.\d+|/[1-9]\d*)?|(?<![\w.])\.\d+)"
_NUMBER = re.compile(_DIGITS)
_FINAL_ANSWER = re.compile(rf"(?:####|\\boxed\{{)\s*\$?({_DIGITS})")
_BARE_NUMBER = re.compile(rf"\s*\$?({_DIGITS})\s*[.%]?\s*")
_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.S)


class _Words:
    """rouge-score's own tokenizer drops every letter outside a-z, which scores most languages as 0."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(r"[^\W_]+", text.lower())


@cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=_Words())


def reference_scores(prediction: str, reference: str) -> dict[str, float]:
    """ROUGE F1 and exact match. If the reference is a number or marks one as final, also whether it is matched."""
    scores = {name: float(score.fmeasure) for name, score in _scorer().score(reference, prediction).items()}
    scores["exact_match"] = exact_match(prediction, reference)
    if final_number(reference) is not None:
        scores["answer_match"] = answer_match(prediction, reference)
    return scores


def exact_match(prediction: str, reference: str) -> float:
    return float(prediction.strip() == reference.strip())


def final_number(reference: str) -> float | None:
    """None unless the text is a bare number, or marks one with `####` or `\\boxed{}`."""
    bare = _BARE_NUMBER.fullmatch(reference)
    found = [bare[1]] if bare else _FINAL_ANSWER.findall(reference)
    return _value(found[-1]) if found else None


def _value(number: str) -> float:
    numerator, _, denominator = number.replace(",", "").replace("\u2212", "-").partition("/")
    return float(numerator) / float(denominator or 1)


def _last_number(text: str) -> float | None:
    found = _FINAL_ANSWER.findall(text) or _NUMBER.findall(text)
    return _value(found[-1]) if found else None


def answer_match(prediction: str, reference: str) -> float:
    """Whether the last numbers agree. A reference without a number must stand in the prediction, word for word."""
    if (expected := _last_number(reference)) is not None:
        return float(_last_number(prediction) == expected)
    wanted, given = (" ".join(_content_words(text) or _Words().tokenize(text)) for text in (reference, prediction))
    return float(f" {wanted} " in f" {given} ") if wanted else exact_match(prediction, reference)


def _content_words(text: str) -> list[str]:
    """As SQuAD compares answers: in lower case, and without punctuation or English articles."""
    return [word for word in re.sub(r"[^\w\s]|_", "", text.lower()).split() if word not in ("a", "an", "the")]


def token_f1(prediction: str, reference: str) -> float:
    given, wanted = _content_words(prediction), _content_words(reference)
    if not wanted:  # Such as the choice "A".
        given, wanted = _Words().tokenize(prediction), _Words().tokenize(reference)
    if not given or not wanted:
        return float(given == wanted)
    return 2 * (Counter(given) & Counter(wanted)).total() / (len(given) + len(wanted))


def valid_json(prediction: str) -> float:
    """Whether it is one JSON object or array, alone or in a code fence."""
    fenced = _FENCED.fullmatch(prediction.strip())
    try:
        return float(isinstance(json.loads(fenced[1] if fenced else prediction, parse_constant=int), dict | list))
    except (ValueError, RecursionError):
        return 0.0


def _rouge(name: str) -> Callable[[str, str], float]:
    return lambda prediction, reference: float(_scorer().score(reference, prediction)[name].fmeasure)


COMPARISONS: dict[str, Callable[[str, str], float]] = {
    "answer_match": answer_match,
    "exact_match": exact_match,
    "token_f1": token_f1,
    **{name: _rouge(name) for name in ("rouge1", "rouge2", "rougeL")},
}


def repetition(ids: list[int]) -> float:
    """The share of a completion's 4-grams that it has used before."""
    grams = [tuple(ids[i : i + 4]) for i in range(len(ids) - 3)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def behaviour(ids: list[int], stop_ids: set[int]) -> dict[str, float]:
    """What can be said of a sample without knowing the task."""
    return {"stop_rate": float(bool(ids) and ids[-1] in stop_ids), "length": len(ids), "repetition": repetition(ids)}
