"""The groups of `eval_group_by`: the rows that have the same value in one column."""

import json
from contextlib import suppress

from .formats import Item, cells_of, unpack
from .prepare import Rows, is_prepared, own_cells, undecoded

EMPTY, MOST_GROUPS = "(empty)", 200


def group_of(row: Item, column: str) -> str:
    with suppress(ValueError):  # Encoding will name such a row.
        if (cell := unpack(row).get(column.strip().lower())) is not None:
            text = cell if isinstance(cell, str) else json.dumps(cell, default=str, ensure_ascii=False)
            return " ".join(text.split()) or EMPTY
    return EMPTY


def written_cells(dataset: Rows) -> list[Item]:
    """Of each row, whether the rows are prepared or not."""
    return list(map(own_cells if is_prepared(dataset) else cells_of, undecoded(dataset)))


def checked_groups(groups: list[str], column: str, dataset: Rows) -> list[str]:
    """The different ones among `groups`, which has one for each row of the `dataset`."""
    different = sorted(set(groups))
    if different == [EMPTY]:
        names = dict.fromkeys(name for cells in written_cells(dataset) for name in cells)
        raise ValueError(f"`eval_group_by` is {column!r}, and no row fills such a column. Choose from {list(names)}.")
    if len(different) > MOST_GROUPS:
        raise ValueError(
            f"`eval_group_by` is {column!r}, which has {len(different):,} different values, and the limit is "
            f"{MOST_GROUPS}. Choose a column with fewer."
        )
    return different


def groups_in(dataset: Rows, column: str) -> list[str]:
    return checked_groups([group_of(cells, column) for cells in written_cells(dataset)], column, dataset)
