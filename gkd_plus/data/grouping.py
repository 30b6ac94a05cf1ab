"""Regroups the rows of a step into micro-batches of like length."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from ..types import Row


def regrouped(batches: Sequence[list[Row]]) -> list[list[Row]]:
    """The step's loss is a sum over its tokens, so this leaves it unchanged. The number of micro-batches stays too.

    Batches for which a collator made keys of its own stay as they are, since only it knows how those would be split.
    """
    rows = [row for batch in batches for row in batch]
    if any(row.collated and row.collated.own_keys for row in rows):
        return list(batches)
    return group_by_length([replace(row, collated=None) if row.collated else row for row in rows], len(batches))


def group_by_length(rows: list[Row], count: int) -> list[list[Row]]:
    """`count` groups of rows of like length, the largest of them as small as it can be once padded.

    Long rows thus go into small groups, which lowers the step's peak memory as well as its padding.
    """
    rows = sorted(rows, key=lambda row: -len(row.input_ids) - len(row.labels))
    sizes = [max(1, len(row.input_ids) + len(row.labels)) for row in rows]

    def edges(most: int) -> list[int]:
        found = [0]
        for left in reversed(range(count)):  # Each later group must get at least one row.
            found.append(min(found[-1] + max(1, most // sizes[found[-1]]), len(rows) - left))
        return found

    most = bisect_left(range(sizes[0] * len(rows)), True, key=lambda most: edges(most)[-1] == len(rows))
    return [rows[start:end] for start, end in pairwise(edges(most))]
