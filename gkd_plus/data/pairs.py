"""Rows for embedding models: plain sentences, or questions with answers, and any negatives and scores."""

import re
from contextlib import suppress
from functools import partial

from datasets import DatasetDict, Features, List, Value

from .formats import cells_of, is_blank, unpack
from .messages import RowError, as_text
from .prepare import Rows
from .texts import Cells, Columns, as_list, as_number, filled_rows, read_rows, take_text

PAIR_COLUMNS = ["question", "answer", "negatives", "scores", "text"]
NAMES = {"question": ("question", "query", "anchor"), "answer": ("answer", "positive", "passage", "document")}
SENTENCE = ("text", "sentence", "sentences")
NEGATIVE = re.compile(r"(hard_)?negatives?(_\d+)?")
_SCORE = re.compile(
    r"(teacher_)?(label|score)s?|(answer|pos|positive)_score|(?P<last>neg(ative)?s?(_\d+)?_scores?(_\d+)?)"
)
_PAIRS = {"question": Value("string"), "answer": Value("string"), "negatives": List(Value("string"))}


def prepare_pairs(dataset: Rows, split: str, columns: Columns, reads_scores: bool = True) -> Rows:
    """The first row says which kind they all are."""
    if isinstance(dataset, dict):
        return DatasetDict({name: prepare_pairs(each, name, columns, reads_scores) for name, each in dataset.items()})
    if dataset is None:
        return None
    rows = filled_rows(dataset, split)
    first: Cells = {}
    with suppress(ValueError):  # Reading it will name the row.
        first = unpack(next(iter(rows)), columns)
    has_one_column = len(cells_of(next(iter(rows)))) == 1 and not columns
    if (
        "text" in (columns or {})
        or has_one_column
        or (first.keys() & SENTENCE and not first.keys() & NAMES["question"])
    ):
        return read_rows(rows, split, columns, _sentence, Features({"text": Value("string")}))
    has_scores = False
    with suppress(ValueError):  # A `label` may be a topic's name.
        has_scores = reads_scores and ("scores" in (columns or {}) or bool(_scores(first)))
    features = Features(_PAIRS | ({"scores": List(Value("float32"))} if has_scores else {}))
    return read_rows(rows, split, columns, partial(_pair, has_scores=has_scores), features)


def _sentence(cells: Cells) -> Cells:
    return {"text": take_text(cells, list(cells) if len(cells) == 1 else SENTENCE)}


def _scores(cells: Cells) -> list[float]:
    """The answer's, and then the negatives'."""
    matches = [match for name in cells if (match := _SCORE.fullmatch(name))]
    names = ["scores"] if "scores" in cells else [x[0] for x in sorted(matches, key=lambda x: bool(x["last"]))]
    return [as_number(score) for name in names for score in as_list(cells.pop(name))]


def _pair(cells: Cells, has_scores: bool) -> Cells:
    pair: Cells = {role: take_text(cells, names) for role, names in NAMES.items()}
    negatives = [text for name in list(cells) if NEGATIVE.fullmatch(name) for text in as_list(cells.pop(name))]
    pair["negatives"] = [as_text(text, "negatives") for text in negatives if not is_blank(text)]
    if has_scores:
        pair["scores"], count = _scores(cells), len(pair["negatives"])
        if len(pair["scores"]) not in (count or 1, count + 1):
            raise RowError(
                f"it has {len(pair['scores'])} scores and {count} negatives. Give a score for the answer and for each "
                "negative, or the answer's margin over each negative."
            )
    return pair
