"""Rewrites the formats that TRL's SFT pipeline does not read as ones that it does."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from datasets import Dataset, Features, IterableDataset, Json, List, Value

from ..distributed import main_first
from .dialect import Dialect
from .encoding import naming
from .formats import JSON_COLUMN, KEEP_COLUMN, PLACE_COLUMN, Example, Item, read_example, unpack
from .messages import RowError
from .prepare import Rows, rows_at_once

_FEATURES = {"input_ids": List(Value("int32")), "labels": List(Value("int32")), "chat_template_kwargs": Json()}
_TRLS_ROLES = ("system", "developer", "user", "assistant", "tool")


def trls_columns(row: Item, text_field: str) -> dict[str, str] | None:
    """The columns that TRL reads of a row as it is, or None if it would misread the row or not read it at all."""
    if "prompt" in row:
        return {name: name for name in ("prompt", "completion") if name in row}
    turns = row.get("messages")
    if isinstance(turns, list) and all(isinstance(turn, dict) and turn.get("role") in _TRLS_ROLES for turn in turns):
        return {"messages": "messages"}
    return {"text": text_field} if text_field in row and not {"messages", "conversations"} & set(row) else None


def to_trl_format(
    dataset: Rows, split: str, columns: Mapping[str, str] | None, text_field: str, dialect: Dialect | None = None
) -> Rows:
    """A data set that TRL can read is returned as it is, unless its turns must be spelled in a `dialect`.

    A rewritten row keeps what it was, as a row from a file does.
    """
    first = next(iter(dataset), None) if isinstance(dataset, Dataset | IterableDataset) else None
    if first is None or {"input_ids", "image", "images"} & set(first):
        return dataset
    if JSON_COLUMN not in first and not columns and (native := trls_columns(first, text_field)):
        if dialect is None or "text" in native:
            return dataset
        columns = native
    convert = partial(_convert, split=f"{split} set", columns=columns, text_field=text_field, dialect=dialect)

    def work() -> Rows:
        size = {"writer_batch_size": rows_at_once(dataset)} if isinstance(dataset, Dataset) else {}
        filled = dataset.filter(lambda row: bool(unpack(row)), batch_size=size.get("writer_batch_size", 16))
        shape = convert(next(iter(filled)), 0, keys=None)
        features = {
            k: _FEATURES.get(k, List(Json()) if isinstance(v, list) else Value("string")) for k, v in shape.items()
        }
        options = {"with_indices": True, "remove_columns": list(first), "features": Features(features)}
        return filled.map(partial(convert, keys=list(shape)), **options, **size)

    return main_first(work)


def _convert(
    row: Item,
    index: int,
    split: str,
    columns: Mapping[str, str] | None,
    text_field: str,
    dialect: Dialect | None,
    keys: list[str] | None,
) -> dict[str, Any]:
    with naming(row, index, split):
        example = read_example(row, columns, text_field)
        assert example is not None
        if dialect is not None and example.messages is not None:
            example = replace(example, messages=dialect.adapted(example.messages))
        converted = _trl_row(example, text_field) | {name: row.get(name) for name in (PLACE_COLUMN, KEEP_COLUMN)}
        converted[JSON_COLUMN] = row.get(JSON_COLUMN) or json.dumps(dict(row), default=str)
        if keys is not None and list(converted) != keys:
            raise RowError(f"its format differs from the first row's ({keys[:-3]}). SFT needs one format throughout.")
    return converted


def _trl_row(example: Example, text_field: str) -> dict[str, Any]:
    if example.input_ids is not None:
        return {
            key: example.unpadded(ids or example.input_ids)
            for key, ids in (("input_ids", None), ("labels", example.labels))
        }
    if example.text is not None:
        return {text_field: example.text}
    if example.completion is not None:
        return {"prompt": example.prompt, "completion": example.completion}
    if not any(turn["role"] == "assistant" for turn in (example.messages or [])[example.prompt_turns :]):
        raise RowError("it has no answer. Add one, name its column in `dataset_columns`, or use GKD with `lmbda=1`.")
    assert example.messages is not None
    kwargs = dict(example.template_kwargs)
    turns = {"messages": example.messages}
    if example.prompt_turns is not None:  # TRL leaves the prompt out of the loss only in this form.
        turns = {
            "prompt": example.messages[: example.prompt_turns],
            "completion": example.messages[example.prompt_turns :],
        }
    return turns | {"tools": json.dumps(kwargs.pop("tools", [])), "chat_template_kwargs": kwargs}
