"""Rewrites the formats that TRL's SFT pipeline does not read as ones that it does."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from datasets import Dataset, Features, IterableDataset, Json, List, Value

from ..distributed import main_first
from .encoding import naming
from .formats import Example, RowError, read_example, unpack
from .prepare import Rows

_TRL_COLUMNS = {"input_ids", "messages", "conversations", "prompt", "image", "images"}
_FEATURES = {"input_ids": List(Value("int32")), "labels": List(Value("int32")), "chat_template_kwargs": Json()}


def to_trl_format(dataset: Rows, split: str, columns: Mapping[str, str] | None, text_field: str) -> Rows:
    """A data set that TRL can read is returned as it is."""
    first = next(iter(dataset), None) if isinstance(dataset, Dataset | IterableDataset) else None
    if first is None or "input_ids" in first or (not columns and set(first) & {*_TRL_COLUMNS, text_field}):
        return dataset
    convert = partial(_convert, split=f"{split} set", columns=columns, text_field=text_field)

    def work() -> Rows:
        filled = dataset.filter(lambda row: bool(unpack(row)))
        shape = convert(next(iter(filled)), 0, keys=None)
        features = {
            k: _FEATURES.get(k, List(Json()) if isinstance(v, list) else Value("string")) for k, v in shape.items()
        }
        options = {"with_indices": True, "remove_columns": list(first), "features": Features(features)}
        return filled.map(partial(convert, keys=list(shape)), **options)

    return main_first(work)


def _convert(
    row: Mapping[str, Any],
    index: int,
    split: str,
    columns: Mapping[str, str] | None,
    text_field: str,
    keys: list[str] | None,
) -> dict[str, Any]:
    with naming(row, index, split):
        example = read_example(row, columns, text_field)
        converted = _trl_row(example, text_field) if example else {}
        if not converted or (keys is not None and list(converted) != keys):
            raise RowError(f"its format differs from the first row's ({keys}). SFT needs one format throughout.")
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
    if example.messages is None or example.messages[-1]["role"] != "assistant":
        raise RowError("it has no answer. Add one, name its column in `dataset_columns`, or use GKD with `lmbda=1`.")
    kwargs = dict(example.template_kwargs)
    turns = {"messages": example.messages}
    if example.prompt_turns is not None:  # TRL leaves the prompt out of the loss only in this form.
        turns = {
            "prompt": example.messages[: example.prompt_turns],
            "completion": example.messages[example.prompt_turns :],
        }
    return turns | {"tools": json.dumps(kwargs.pop("tools", [])), "chat_template_kwargs": kwargs}
