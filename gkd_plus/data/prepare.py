"""Checks and tokenizes a whole data set once, before the first step."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import pyarrow.compute as pc
import torch
from datasets import Dataset, Features, Image, IterableDataset, List, Value, concatenate_datasets
from transformers import PreTrainedTokenizerBase

from ..core.distributed import main_first
from ..vision.reading import storable
from .encode.encoder import Encoded, Encoder, naming, refuse_unshared
from .formats import FORMATS, Item, cells_of, read_example, unpack
from .summary import FINDINGS, STREAM_ROWS, reporting_stream, summarized

_PER_TOKEN = "per_token_json"
_LOOKED_AT = 100  # Rows, to see whether they have turns.
_IDS = List(Value("int32"))
FEATURES = Features(
    {
        "input_ids": _IDS,
        "labels": _IDS,
        "prompt_ids": _IDS,
        "cut_prompt": Value("bool"),
        "cut_answer": Value("bool"),
        "format": Value("string"),
        _PER_TOKEN: Value("string"),
        FINDINGS: Value("string"),
    }
)
_RESERVED = set(FEATURES)
_BATCH_ROWS, _BATCH_BYTES = 256, 4 << 20
_ASIDE = "source:"  # In front of a column of the source whose name is reserved.

Rows = Any  # A `Dataset`, an `IterableDataset`, one of torch's data sets or a list. They have no type in common.


def is_prepared(dataset: Rows) -> bool:
    names = getattr(dataset, "column_names", None)
    if names is None and isinstance(dataset, IterableDataset):
        names = next(iter(dataset), ())
    return set(FEATURES) <= set(names or ())


def encoded_item(item: Item) -> Encoded:
    ids, labels, prompt = (list(map(int, item[name])) for name in ("input_ids", "labels", "prompt_ids"))
    return Encoded(ids, labels, prompt, per_token=json.loads(item.get(_PER_TOKEN) or "{}"))


def own_cells(item: Item) -> dict[str, Any]:
    """The cells that a prepared item had in its source."""
    return cells_of({name.removeprefix(_ASIDE): cell for name, cell in item.items() if name not in _RESERVED})


def as_table(rows: Rows) -> Dataset:
    items = [rows[i] for i in range(len(rows))]
    names = dict.fromkeys(name for item in items for name in item)  # The first row may lack some.
    columns = {name: storable([item.get(name) for item in items]) for name in names}
    return Dataset.from_dict(columns, on_mixed_types="use_json")


def prepare_dataset(
    dataset: Rows,
    encoder: Encoder,
    split: str,
    num_proc: int | None = None,
    formatting_func: Callable[[dict], str] | None = None,
) -> Dataset | IterableDataset:
    """Rows of `FEATURES`, beside the source's own columns. A stream is checked and tokenized as it is read."""
    if is_prepared(dataset):
        return dataset
    if isinstance(dataset, torch.utils.data.IterableDataset) and not isinstance(dataset, IterableDataset):
        dataset = IterableDataset.from_generator(partial(iter, dataset))
    elif not isinstance(dataset, Dataset | IterableDataset):
        dataset = as_table(dataset)

    def stream() -> IterableDataset:
        encode = partial(_encode_batch, encoder=encoder, split=f"{split} set", formatting_func=formatting_func)
        mapped = dataset.map(partial(_with_source, encode=encode), batched=True, batch_size=16, with_indices=True)
        prepared = reporting_stream(mapped, split).filter(_has_tokens, input_columns="input_ids")
        if next(iter(prepared), None) is None:
            raise ValueError(f"The {split} set has no usable row.")
        return prepared

    def table() -> Dataset:
        mapped = tokenized(dataset, encoder, split, num_proc, formatting_func)
        summary = summarized(mapped, split)
        summary.refuse_if_empty(encoder.budget.prompt_room())
        summary.report()
        return mapped.filter(_has_tokens, input_columns="input_ids") if summary.dropped else mapped

    return main_first(stream if isinstance(dataset, IterableDataset) else table)


def tokenized(
    dataset: Dataset,
    encoder: Encoder,
    split: str,
    num_proc: int | None = None,
    formatting_func: Callable[[dict], str] | None = None,
) -> Dataset:
    """A row for each of the source's, those to be dropped too."""
    if not len(dataset):
        raise ValueError(f"The {split} set is empty.")
    encode = partial(_encode_batch, encoder=encoder, split=f"{split} set", formatting_func=formatting_func)
    encode = partial(encode, stamp=encoder.stamp(undecoded(dataset)))
    size, columns = rows_at_once(dataset), dataset.column_names
    mapped = undecoded(dataset).map(
        encode,
        batched=True,
        batch_size=size,
        writer_batch_size=size,
        with_indices=True,
        remove_columns=columns,
        features=FEATURES,
        num_proc=num_proc,
        desc=f"Tokenizing {split}",
    )
    source = dataset.with_format(None).rename_columns({name: _ASIDE + name for name in _RESERVED & set(columns)})
    return concatenate_datasets([mapped.with_format(None), source], axis=1)  # This copies nothing.


def undecoded(dataset: Rows) -> Rows:
    """Its image columns give the files' bytes. The encoder then decodes one at a time, and can name a damaged one."""
    for name, feature in dict(getattr(dataset, "features", None) or {}).items():
        if isinstance(feature, Image):
            dataset = dataset.cast_column(name, Image(decode=False))
        elif isinstance(feature, List) and isinstance(feature.feature, Image):
            dataset = dataset.cast_column(name, List(Image(decode=False)))
    return dataset


def has_turns(dataset: Rows, columns: dict[str, str] | None, text_field: str) -> bool:
    """Unless its first rows are all seen to be text without a chat template."""
    rows = [] if dataset is None else list(islice(undecoded(dataset), _LOOKED_AT))
    with suppress(ValueError):
        found = (read_example(row, columns, text_field) for row in rows)
        return not rows or any(each is not None and each.messages is not None for each in found)
    return True


def rows_at_once(dataset: Dataset) -> int:
    """So many that a batch's bytes are bounded, however long the rows are."""
    largest = max(table.nbytes for table in dataset.with_format("arrow").iter(_BATCH_ROWS))
    return max(1, min(_BATCH_ROWS, min(_BATCH_ROWS, len(dataset)) * _BATCH_BYTES // max(1, largest)))


def _has_tokens(ids: list[int]) -> bool:
    return len(ids) > 0


def _with_source(
    batch: Mapping[str, list], indices: list[int], encode: Callable[..., dict[str, list]]
) -> dict[str, list]:
    return {_ASIDE + name: batch[name] for name in batch if name in _RESERVED} | encode(batch, indices)


def _encode_batch(
    batch: Mapping[str, list],
    indices: list[int],
    encoder: Encoder,
    split: str,
    formatting_func: Callable[[dict], str] | None,
    stamp: str = "",  # It keys the cache.
) -> dict[str, list]:
    rows = [dict(zip(batch, values, strict=True)) for values in zip(*(batch[name] for name in batch), strict=True)]
    if formatting_func is not None:
        kept = [{name: unpack(row).get(name) for name in encoder.teachers_columns} for row in rows]
        rows = [out if isinstance(out, dict) else {"text": out} for out in map(formatting_func, map(cells_of, rows))]
        rows = [row | cells for row, cells in zip(rows, kept, strict=True)]
    encoded = encoder(rows, indices, split)
    columns = {name: [getattr(row, name) for row in encoded] for name in FEATURES if name not in (FINDINGS, _PER_TOKEN)}
    columns[FINDINGS] = ["\0".join(sorted(row.findings)) for row in encoded]
    return columns | {_PER_TOKEN: [json.dumps(row.per_token) if row.per_token else "" for row in encoded]}


def check_vocabulary(
    dataset: Rows, split: str, tokenizer: PreTrainedTokenizerBase, vocab: int, student_only: frozenset[int]
) -> None:
    """For rows that the user has tokenized, and that no encoder sees."""
    suspect = student_only or vocab < len(tokenizer)
    if suspect and isinstance(dataset, Dataset) and "input_ids" in dataset.column_names:
        for index, ids in enumerate(dataset.with_format(None)["input_ids"]):
            with naming(None, index, f"tokenized {split} set"):
                refuse_unshared(set(ids), tokenizer, vocab, student_only)


def ids_and_labels(prepared: Dataset | IterableDataset) -> Dataset | IterableDataset:
    """Beside the source's own columns."""
    names = prepared.column_names or next(iter(prepared))
    ours = {*FEATURES, *FORMATS["pre-tokenized"]} - {"input_ids", "labels"}
    return prepared.remove_columns([name for name in names if name in ours or name.startswith(_ASIDE)])


def longest(prepared: Dataset | IterableDataset, column: str) -> int:
    """Of a stream, among its first rows."""
    if isinstance(prepared, IterableDataset):
        return max(len(row[column]) for row in prepared.take(STREAM_ROWS))
    tables = prepared.select_columns(column).with_format("arrow").iter(10_000)
    return max(pc.max(pc.list_value_length(table[column])).as_py() for table in tables)


def named_splits(train: Rows, held_out: Rows | dict[str, Rows]) -> list[tuple[str, Rows]]:
    splits = [("train", train), *(held_out if isinstance(held_out, dict) else {"eval": held_out}).items()]
    return [(name, dataset) for name, dataset in splits if dataset is not None]
