"""Rows for embedding models: plain sentences, or questions with answers, and any negatives and scores."""

import re
from functools import partial
from typing import Any

from datasets import DatasetDict, Features, List, Value

from .formats import is_blank
from .messages import RowError, as_text
from .prepare import Rows
from .texts import (
    Cells,
    Columns,
    as_list,
    as_number,
    column_for,
    filled_rows,
    first_cells,
    only_column,
    read_rows,
    take_text,
)

PAIR_COLUMNS = ["question", "answer", "negatives", "scores", "text"]
NAMES = {
    "question": ("question", "query", "anchor", "sentence1", "text1", "question1"),
    "answer": ("answer", "positive", "passage", "document", "sentence2", "text2", "question2"),
}
SENTENCE = ("text", "sentence", "sentences")
NEGATIVE = re.compile(r"(hard_)?negatives?(_\d+)?")
_SCORE = re.compile(
    r"(teacher_)?(label|score)s?|(answer|pos|positive)_score|(?P<last>neg(ative)?s?(_\d+)?_scores?(_\d+)?)"
)
_PAIRS = {"question": Value("string"), "answer": Value("string"), "negatives": List(Value("string"))}


def prepare_pairs(dataset: Rows, split: str, columns: Columns, reads_scores: bool = True) -> Rows:
    """The first rows say which kind they all are."""
    if isinstance(dataset, dict):
        return DatasetDict({name: prepare_pairs(each, name, columns, reads_scores) for name, each in dataset.items()})
    if dataset is None:
        return None
    rows = filled_rows(dataset, split)
    first = first_cells(rows, columns)
    has_pairs = "text" not in (columns or {}) and column_for(NAMES["question"], first) and len(first) > 1
    if not has_pairs and (text := column_for(SENTENCE, first) or only_column(first)):
        return read_rows(rows, split, columns, partial(_sentence, name=text), Features({"text": Value("string")}))
    scores = _score_columns(first)
    if scores and not reads_scores:
        if not any(map(NEGATIVE.fullmatch, first)) and len(set(map(str, first[scores[0]]))) > 1:
            raise ValueError(
                f"With a teacher every pair counts as a right one, but these differ in their `{scores[0]}`. Keep only "
                "the right pairs and drop that column, or leave out the teacher to learn from it."
            )
        scores = []
    features = Features(_PAIRS | ({"scores": List(Value("float32"))} if scores else {}))
    return read_rows(rows, split, columns, partial(_pair, scores=scores), features)


def _sentence(cells: Cells, name: str) -> Cells:
    return {"text": take_text(cells, [name])}


def _score_columns(first: dict[str, list[Any]]) -> list[str]:
    """The answer's, and then the negatives'. A `label` may also hold a topic's name."""
    numeric = (name for name, cells in first.items() if any(re.fullmatch(r"[-+\d.,e \[\]]+", str(x)) for x in cells))
    matches = sorted(filter(None, map(_SCORE.fullmatch, numeric)), key=lambda match: bool(match["last"]))
    names = ["scores"] if first.get("scores") else [match[0] for match in matches]
    if names[1:] and not matches[1]["last"]:
        raise ValueError(f"Both `{names[0]}` and `{names[1]}` could be the scores. Name `scores` in `dataset_columns`.")
    return names


def _pair(cells: Cells, scores: list[str]) -> Cells:
    pair: Cells = {role: take_text(cells, names) for role, names in NAMES.items()}
    negatives = [text for name in list(cells) if NEGATIVE.fullmatch(name) for text in as_list(cells.pop(name))]
    pair["negatives"] = [as_text(text, "negatives") for text in negatives if not is_blank(text)]
    if scores:
        pair["scores"] = [as_number(score) for name in scores for score in as_list(cells.pop(name, None))]
        count = len(pair["negatives"])
        if len(pair["scores"]) not in (count or 1, count + 1):
            raise RowError(
                f"it has {len(pair['scores'])} scores and {count} negatives. Give a score for the answer and for each "
                "negative, or the answer's margin over each negative."
            )
    return pair
