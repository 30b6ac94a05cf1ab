"""Rows for classifiers and embedding models. They stay text until they are batched."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from datasets import Dataset, Features, IterableDataset, Value

from ..core.distributed import main_first, note, rank
from .encode.encoder import naming
from .findings import UNUSED, Findings, finding
from .formats import Item, cells_of, is_blank, mapped_from, refuse_if_large, unpack
from .held_out import key_of
from .messages import RowError, as_text, parsed
from .prepare import Rows, as_table, undecoded
from .summary import STREAM_ROWS

_LOOKED_AT = 100
Columns = Mapping[str, str] | None
Cells = dict[str, Any]
Reader = Callable[[Cells], Cells]  # It takes the cells that it uses out of those that it is given.


def first_cells(rows: Rows, columns: Columns) -> dict[str, list[Any]]:
    """By column, the filled cells of the first rows. A column that is empty in all of them is there too."""
    found: dict[str, list[Any]] = {name: [] for name in columns or ()}
    for index, row in enumerate(islice(rows, _LOOKED_AT)):
        with naming(row, index, "data"):
            found = {str(name).strip().lower(): [] for name in cells_of(row)} | found
            for name, cell in unpack(row, columns).items():
                found.setdefault(name, []).append(cell)
    return found


def column_for(names: Sequence[str], present: Collection[str]) -> str | None:
    return next((name for name in names if name in present), None)


def only_column(present: Collection[str]) -> str | None:
    if len(present) == 1 and len((name := next(iter(present))).split()) > 3:
        raise ValueError(f"The file's first line, {name[:40]!r}, would be its header. Put a line `text` above it.")
    return next(iter(present)) if len(present) == 1 else None


def take_text(cells: Cells, names: Sequence[str]) -> str:
    """The first of these cells that is filled. It is taken out of them."""
    if (name := column_for(names, cells)) is None:
        raise RowError(f"it fills {list(cells)} but none of {names}. Fill one, or name yours in `dataset_columns`.")
    return as_text(cells.pop(name), name)


def as_list(cell: Any) -> list[Any]:
    """A CSV file holds a list as JSON text. Any other text that opens with a bracket is text."""
    with suppress(ValueError):
        return parsed({"cell": cell}, "cell", list)  # type: ignore[no-any-return]
    if isinstance(cell, str) and re.fullmatch(r"""\s*\[['"].*['"]\]\s*""", cell, re.S):
        raise RowError(f"{cell[:40]}... is a list as Python prints it. Write it with `json.dumps`, or save JSONL.")
    return [] if cell is None else [cell]


def as_number(cell: Any) -> float:
    with suppress(ValueError, TypeError):
        if math.isfinite(number := float(cell)):
            return number
    raise RowError(f"its score {str(cell)[:40]!r} must be a number, such as 0.5.")


def text_key(row: Item, columns: Columns, names: Sequence[str]) -> str:
    """Of the row's first text, which keeps held-out rows apart. A blank row has an empty one."""
    with naming(row, 0, "data"):
        cells = unpack(row, columns if unpack(row) else None)
    text = cells.get(column_for(names, cells) or "") or (next(iter(cells.values())) if len(cells) == 1 else cells)
    return key_of(" ".join(str(text).split())) if text else ""


def head(rows: Rows) -> Dataset:
    """All of a table, and the first rows of a stream."""
    return rows if isinstance(rows, Dataset) else Dataset.from_list(list(rows.take(STREAM_ROWS)))


def filled_rows(dataset: Rows, split: str) -> Rows:
    if not isinstance(dataset, Dataset | IterableDataset):
        dataset = as_table(dataset)
    filled = main_first(lambda: undecoded(dataset).filter(lambda row: bool(unpack(row))))
    if next(iter(filled), None) is None:
        raise ValueError(f"The {split} set is empty.")
    return filled


def read_rows(rows: Rows, split: str, columns: Columns, reader: Reader, features: Features) -> Rows:
    """Of `filled_rows`. It says which columns are not used."""

    def read(row: Item, index: int) -> Cells:
        with naming(row, index, f"{split} set"):
            lists: Cells = {str(name).strip().lower(): [] for name, x in cells_of(row).items() if isinstance(x, list)}
            found = reader(cells := lists | unpack(row, columns))
            refuse_if_large(list(found.values()))
        return found | {
            UNUSED: json.dumps(sorted({name for name in cells if not is_blank(cells[name])} - mapped_from(columns)))
        }

    names, both = list(next(iter(rows))), Features(features | {UNUSED: Value("string")})
    read_ones = main_first(lambda: rows.map(read, with_indices=True, remove_columns=names, features=both))
    unused = (finding(UNUSED, f"the column `{name}`") for each in head(read_ones)[UNUSED] for name in json.loads(each))
    for message in Findings(Counter(unused)).messages(split):
        note(message)
    return read_ones.remove_columns(UNUSED)


def note_long_texts(rows: Rows, split: str, tokens_of: Callable[[Cells], int], limit: int, whose: str) -> None:
    """An encoder reads only a text's opening, in training as in use."""

    def is_long(row: Cells) -> bool:
        return len(str(row).encode()) > limit - 8 and tokens_of(row) > limit  # No byte makes more than one token.

    if long := [index for index, row in enumerate(head(rows)) if is_long(row)] if rank() == 0 else []:
        note(
            f"{split} set: {len(long):,} rows (first: row {long[0]}) go beyond the {limit:,} tokens that {whose} reads."
        )
