"""BLEU and chrF, from sacrebleu and on its scale of 0 to 100. A set's score is of all rows together."""

import json
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import regex

NAMES = ("bleu", "chrf")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Khmer}\p{Lao}\p{Myanmar}]")


@cache
def scorer(name: str, by_character: bool = False, of_one_row: bool = False) -> Any:
    if find_spec("sacrebleu") is None:
        raise ValueError(f"`{name}` needs sacrebleu. Install the `translation` extra, or `pip install sacrebleu`.")
    from sacrebleu import BLEU, CHRF

    return CHRF() if name == "chrf" else BLEU(tokenize="char" if by_character else None, effective_order=of_one_row)


def row_score(name: str, answer: str, reference: str) -> float:
    return float(scorer(name, bool(_UNSPACED.search(reference)), True).sentence_score(answer, [reference]).score)


def corpus_score(name: str, answers: Sequence[str], references: Sequence[str]) -> tuple[float, float]:
    """And the reach of its 95% interval."""
    by_character = sum(bool(_UNSPACED.search(text)) for text in references) > len(references) / 2
    found = scorer(name, by_character).corpus_score(answers, [references], n_bootstrap=1000)
    return float(found.score), float(
        json.loads(found.format(width=4, signature="nrefs:1", is_json=True))["confidence_var"]
    )
