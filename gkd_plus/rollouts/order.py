"""A step's rows in the order of the one batch that the ranks slice, which is the same for any number of ranks."""

from collections.abc import Sequence
from typing import TypeVar

from ..core.distributed import gathered, rank
from ..types import Row

T = TypeVar("T")


def real_rows(batches: Sequence[list[Row]]) -> list[Row]:
    return [row for rows in batches for row in rows if row.source != "filler"]


def with_rows(batches: Sequence[list[Row]], rows: Sequence[Row]) -> list[list[Row]]:
    """The batches, with `rows` in the places of their `real_rows`."""
    left = iter(rows)
    return [[row if row.source == "filler" else next(left) for row in each] for each in batches]


def in_order(batches: Sequence[list[Row]], values: Sequence[T]) -> tuple[list[T], list[int]]:
    """From a value for each of this rank's `real_rows`: those of all ranks, and the places of its own among them."""
    keys = [(number, rank(), i) for number, rows in enumerate(batches) for i, _ in enumerate(real_rows([rows]))]
    everyones = sorted(gathered(list(zip(keys, values, strict=True))), key=lambda pair: pair[0])
    return [value for _, value in everyones], [n for n, (key, _) in enumerate(everyones) if key[1] == rank()]
