"""Measures of generated text."""

import re
from functools import cache
from typing import Any

_FINAL_ANSWER = re.compile(r"(?:####|\\boxed\{)\s*\$?(-?\d[\d,]*(?:\.\d+)?)")
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


class _Words:
    """rouge-score's own tokenizer drops every letter outside a-z, which scores most languages as 0."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(r"[^\W_]+", text.lower())


@cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=_Words())


def reference_scores(prediction: str, reference: str) -> dict[str, float]:
    """ROUGE F1 and exact match, from 0 to 1. If the reference marks a final number, also whether it is matched."""
    scores = {name: float(score.fmeasure) for name, score in _scorer().score(reference, prediction).items()}
    scores["exact_match"] = float(prediction.strip() == reference.strip())
    if expected := _FINAL_ANSWER.findall(reference):
        given = _FINAL_ANSWER.findall(prediction) or _NUMBER.findall(prediction) or ["nan"]
        scores["answer_match"] = float(float(given[-1].replace(",", "")) == float(expected[-1].replace(",", "")))
    return scores


def repetition(ids: list[int]) -> float:
    """The share of a completion's 4-grams that it has used before."""
    grams = [tuple(ids[i : i + 4]) for i in range(len(ids) - 3)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0
