"""Question/answer pairs for embedding models."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from datasets import Dataset, Features, List, Value
from transformers import PreTrainedTokenizerBase

from ..core.distributed import main_first, note
from .encode.encoder import naming
from .formats import is_blank, unpack
from .held_out import key_of
from .messages import RowError, as_text
from .prepare import Rows

PAIR_COLUMNS = ["question", "answer", "negatives"]
_NAMES = {"question": ("question", "query", "anchor"), "answer": ("answer", "positive", "passage", "document")}
_FEATURES = Features({"question": Value("string"), "answer": Value("string"), "negatives": List(Value("string"))})


def prepare_pairs(dataset: Rows, split: str, columns: Mapping[str, str] | None) -> Rows:
    if dataset is None or dataset.features == _FEATURES and not columns:
        return dataset

    def work() -> Rows:
        names = list(next(iter(dataset), None) or ())
        if not names:
            raise ValueError(f"The {split} set is empty.")
        read = partial(_pair, split=f"{split} set", columns=columns)
        filled = dataset.filter(lambda row: bool(unpack(row)))
        return filled.map(read, with_indices=True, remove_columns=names, features=_FEATURES)

    return main_first(work)


def note_long_texts(pairs: Rows, split: str, tokenizer: PreTrainedTokenizerBase, limit: int) -> None:
    """An embedding model reads only a text's opening, in training as in use."""
    if not isinstance(pairs, Dataset):
        return

    def longest(row: Mapping[str, Any]) -> dict[str, int]:
        texts = [row["question"], row["answer"], *row["negatives"]]
        return {"tokens": max(map(len, tokenizer(texts, verbose=False)["input_ids"]))}

    lengths = main_first(lambda: pairs.map(longest, remove_columns=pairs.column_names, desc=f"Measuring {split}"))
    if long := [index for index, tokens in enumerate(lengths["tokens"]) if tokens > limit]:
        note(f"{split} set: {len(long):,} rows (first: row {long[0]}) go beyond the {limit:,} tokens that are read.")


def question_key(row: Mapping[str, Any], columns: Mapping[str, str] | None) -> str:
    """A blank row has an empty one."""
    return key_of(" ".join(_pair(row, 0, "data", columns)["question"].split())) if unpack(row) else ""


def _pair(row: Mapping[str, Any], index: int, split: str, columns: Mapping[str, str] | None) -> dict[str, Any]:
    with naming(row, index, split):
        cells, pair = unpack(row, columns), {}
        for role, names in _NAMES.items():
            if (name := next((name for name in names if name in cells), None)) is None:
                raise RowError(f"it has {list(cells)} but none of {names}. Name its {role} in `dataset_columns`.")
            pair[role] = as_text(cells[name], name)
        groups = [value for name, value in cells.items() if re.fullmatch(r"(hard_)?negatives?(_\d+)?", name)]
        negatives = [text for group in groups for text in (group if isinstance(group, list) else [group])]
        return pair | {"negatives": [as_text(text, "negatives") for text in negatives if not is_blank(text)]}
