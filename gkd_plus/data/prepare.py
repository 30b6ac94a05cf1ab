"""Checks and tokenizes a whole data set once, before the first step."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow.compute as pc
import torch
from datasets import Dataset, Features, IterableDataset, List, Value

from ..distributed import main_first, note
from .encoding import Encoder, naming, refuse_unshared

_IDS = List(Value("int32"))
FEATURES = Features(
    {
        "input_ids": _IDS,
        "labels": _IDS,
        "prompt_ids": _IDS,
        "cut_prompt": Value("bool"),
        "cut_answer": Value("bool"),
        "lost_tools": Value("bool"),
        "format": Value("string"),
    }
)


def is_prepared(dataset: Any) -> bool:
    return set(FEATURES) <= set(getattr(dataset, "column_names", None) or ())


def prepare_dataset(
    dataset: Any,
    encoder: Encoder,
    split: str,
    num_proc: int | None = None,
    formatting_func: Callable[[dict], str] | None = None,
) -> Any:
    """Rows of `FEATURES`. A stream is checked and tokenized as it is read."""
    if is_prepared(dataset):
        return dataset
    if isinstance(dataset, torch.utils.data.IterableDataset) and not isinstance(dataset, IterableDataset):
        dataset = IterableDataset.from_generator(partial(iter, dataset))
    elif not isinstance(dataset, Dataset | IterableDataset):
        dataset = Dataset.from_list([dataset[i] for i in range(len(dataset))], on_mixed_types="use_json")
    encode = partial(_encode_batch, encoder=encoder, split=f"{split} set", formatting_func=formatting_func)
    options = {"batched": True, "batch_size": 256, "with_indices": True, "features": FEATURES}

    def stream() -> IterableDataset:
        first: dict = next(iter(dataset), {})
        prepared = dataset.map(encode, remove_columns=dataset.column_names or list(first), **options).filter(_kept)
        if next(iter(prepared), None) is None:
            raise ValueError(f"The {split} set has no usable row.")
        return prepared

    def table() -> Dataset:
        if not len(dataset):
            raise ValueError(f"The {split} set is empty.")
        columns = dataset.column_names
        mapped = dataset.map(encode, remove_columns=columns, num_proc=num_proc, desc=f"Tokenizing {split}", **options)
        mapped = mapped.with_format(None)
        counts = count_rows(mapped)
        if counts["dropped"] == len(mapped):
            raise ValueError(
                f"All {len(mapped)} rows of the {split} set are blank, or their chat template alone exceeds the prompt "
                f"budget of {encoder.budget.prompt_room()} tokens. Raise `max_length` or `max_prompt_length`."
            )
        note(
            f"{split} set: {len(mapped):,} rows, {counts['cut_prompt']:,} prompts cut, "
            f"{counts['cut_answer']:,} answers cut, {counts['dropped']:,} rows dropped."
        )
        if counts["lost_tools"]:
            note(
                f"The chat template leaves out the tools or tool calls of {counts['lost_tools']:,} rows, so the "
                "student will not learn them. Set `chat_template_path` to a template that renders tools."
            )
        return mapped.filter(_kept) if counts["dropped"] else mapped

    return main_first(stream if isinstance(dataset, IterableDataset) else table)


def _kept(row: dict[str, Any]) -> bool:
    return len(row["input_ids"]) > 0


def _encode_batch(
    batch: Any, indices: list[int], encoder: Encoder, split: str, formatting_func: Callable[[dict], str] | None
) -> dict[str, list]:
    rows = [dict(zip(batch, values, strict=True)) for values in zip(*(batch[name] for name in batch), strict=True)]
    if formatting_func is not None:
        rows = [out if isinstance(out, dict) else {"text": out} for out in map(formatting_func, rows)]
    encoded = encoder(rows, indices, split)
    return {name: [getattr(row, name) for row in encoded] for name in FEATURES}


def count_rows(prepared: Dataset) -> Counter[str]:
    counts: Counter[str] = Counter()
    for table in prepared.with_format("arrow").iter(10_000):
        counts["dropped"] += pc.sum(pc.equal(pc.list_value_length(table["input_ids"]), 0)).as_py()
        counts.update({name: pc.sum(table[name]).as_py() for name in ("cut_prompt", "cut_answer", "lost_tools")})
    return counts


def check_vocabulary(dataset: Any, split: str, tokenizer: Any, vocab: int, student_only: frozenset[int]) -> None:
    """For rows that another pipeline has tokenized."""
    suspect = student_only or vocab < len(tokenizer)
    if suspect and isinstance(dataset, Dataset) and "input_ids" in dataset.column_names:
        for index, ids in enumerate(dataset.with_format(None)["input_ids"]):
            with naming(None, index, f"tokenized {split} set"):
                refuse_unshared(set(ids), tokenizer, vocab, student_only)
