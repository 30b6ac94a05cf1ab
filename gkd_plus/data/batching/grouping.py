"""Regroups the rows of a step into micro-batches of like length."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from ...types import Layout, Row


def loose_rows(batches: Sequence[list[Row]]) -> list[Row] | None:
    """None if a collator made keys of its own for the batches, since only it knows how those would be split."""
    rows = [row for batch in batches for row in batch]
    if any(row.collated and row.collated.own_keys for row in rows):
        return None
    return [replace(row, collated=None) if row.collated else row for row in rows]


def regrouped(batches: Sequence[list[Row]], layout: Layout) -> list[list[Row]]:
    """The step's loss is a sum over its tokens, so this leaves it unchanged. The number of micro-batches stays too."""
    rows = loose_rows(batches)
    return list(batches) if rows is None else group_by_length(rows, len(batches))


class _Sorted:
    """Rows from the longest to the shortest. If they are `padded`, each takes the room of its group's first."""

    def __init__(self, rows: list[Row], padded: bool) -> None:
        self.rows, self.padded = sorted(rows, key=lambda row: -row.size), padded
        self.sizes = [max(1, row.size) for row in self.rows]
        self.sums = [0, *accumulate(self.sizes)]

    def end(self, start: int, most: int) -> int:
        """Of a group that has at most `most` tokens, or else one row."""
        if self.padded:
            return start + max(1, most // self.sizes[start])
        return max(start + 1, bisect_right(self.sums, self.sums[start] + most) - 1)


def fewest_groups(rows: list[Row], most: int, padded: bool) -> int:
    """How many groups `group_by_length` needs to keep each within `most` tokens. A longer row goes alone."""
    ordered, start, count = _Sorted(rows, padded), 0, 0
    while start < len(rows):
        start, count = ordered.end(start, most), count + 1
    return count


def group_by_length(rows: list[Row], count: int, padded: bool = True) -> list[list[Row]]:
    """`count` groups of rows of like length, the largest of them as small as it can be.

    Long rows thus go into small groups, which lowers the step's peak memory as well as its padding.
    """
    ordered = _Sorted(rows, padded)

    def edges(most: int) -> list[int]:
        found = [0]
        for left in reversed(range(count)):  # Each later group must get at least one row.
            found.append(min(ordered.end(found[-1], most), len(rows) - left))
        return found

    most = bisect_left(range(ordered.sizes[0] * len(rows)), True, key=lambda most: edges(most)[-1] == len(rows))
    return [ordered.rows[start:end] for start, end in pairwise(edges(most))]
