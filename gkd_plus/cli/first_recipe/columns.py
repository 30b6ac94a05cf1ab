"""Which of a file's columns are the prompt and the answer, where their names do not say."""

import json
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ...data.formats import FORMATS
from ...metrics.labels import labels_of
from ...metrics.text import valid_json

Cells = Sequence[Mapping[str, Any]]  # Of some rows, with their names in lower case.
_ANSWER_NAMES = ("label", "labels", "answer", "output", "target", "response", "completion")
_MOST_GROUPS = 20


def _texts(rows: Cells, name: str) -> list[str]:
    cells = (row[name] for row in rows if name in row)
    return [cell if isinstance(cell, str) else json.dumps(cell, default=str) for cell in cells]


def _names(rows: Cells) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def mostly_json(texts: Sequence[str]) -> bool:
    return bool(texts) and statistics.fmean(map(valid_json, texts)) > 0.9


def guessed_columns(rows: Cells) -> dict[str, str] | None:
    """A value for `dataset_columns`. None if the rows are in a known format, or if nothing looks like a prompt."""
    names = _names(rows)
    for asked, answered in (FORMATS["question/answer"], FORMATS["prompt/completion"]):
        if asked in names and answered not in names and "label" in names:
            return {"question": asked, "answer": "label"}
    if any(columns[0] in names for kind, columns in FORMATS.items() if kind != "text"):
        return None
    answer = _answer_column(rows, names)
    words = {
        name: statistics.fmean(len(text.split()) for text in _texts(rows, name)) for name in names if name != answer
    }
    prose = [name for name, count in words.items() if count >= 3 and not labels_of(_texts(rows, name))]
    prose = prose or [name for name in words if name == "text" or len(words) == 1]
    if not prose or (answer is None and (prose == ["text"] or prose[1:])):
        return None
    question = "\n\n".join(f"{{{name}}}" for name in prose) if prose[1:] else prose[0]
    return {"question": question} | ({"answer": answer} if answer else {})


def _could_be_the_answer(name: str, texts: list[str]) -> bool:
    is_date = all(re.match(r"\d+[-/.]\d+[-/.]\d+", text) for text in texts)
    return not is_date and bool(labels_of(texts) or mostly_json(texts) or name.endswith((*_ANSWER_NAMES, "reply")))


def _answer_column(rows: Cells, names: list[str]) -> str | None:
    found = [name for name in names if name in _ANSWER_NAMES]
    found = found or [name for name in names if _could_be_the_answer(name, _texts(rows, name))]
    if found[1:]:
        prompt = max((name for name in names), key=lambda name: sum(map(len, _texts(rows, name))))
        example = json.dumps({"question": prompt, "answer": "COLUMN"}, ensure_ascii=False)
        raise ValueError(
            f"Any of the columns {found} could be the answer. Say which, as in --dataset_columns '{example}'."
        )
    return next(iter(found), None)


def group_column(rows: Cells, columns: Mapping[str, str] | None, has_labels: bool) -> str | None:
    """That of the labels, or else the first with a few values that repeat."""
    names = _names(rows)
    answers = [(columns or {}).get(name, name).strip().lower() for name in ("answer", "completion", "output")]
    if has_labels:
        return next((name for name in answers if name in names), None)
    others = (name for name in names if name not in (*answers, "system", *(x[0] for x in FORMATS.values())))
    return next((name for name in others if 0 < len(labels_of(_texts(rows, name))) <= _MOST_GROUPS), None)
