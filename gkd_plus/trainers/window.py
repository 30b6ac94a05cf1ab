"""Prepares the micro-batches of one optimizer step."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise

import torch

from ..data.layouts import Batch, CausalLayout, Row
from ..generation.sampling import Ids
from ..losses.functional import IGNORE
from ..rollouts.sources import SOURCES
from ..tally import Tally


def collate(layout: CausalLayout, rows: list[Row]) -> Batch:
    return layout.batch(rows) | {"own_sample": torch.tensor([row.own_sample for row in rows])}


def build_window(
    batches: list[Batch], sources: list[str], layout: CausalLayout, complete: Callable[[str, Ids], Ids], tally: Tally
) -> list[Batch]:
    """Give each micro-batch its source's completions, then regroup the step's rows by length.

    Each model samples once for the whole window. The step's loss is a sum over its tokens, so regrouping leaves it
    unchanged, and the number of micro-batches stays the same on every rank.
    """
    groups = [layout.rows(batch) for batch in batches]
    real = [i for i, batch in enumerate(batches) if not batch.get("filler")]
    for source in ("student", "teacher"):
        if source in sources:
            chosen = [i for i in real if sources[i] == source]
            completions = iter(complete(source, [row.prompt or [] for i in chosen for row in groups[i]]))
            for i in chosen:
                rows = [layout.completed(row.prompt or [], next(completions)) for row in groups[i]]
                groups[i] = [row._replace(own_sample=source == "student") for row in rows]
    for i in real:
        for source in SOURCES:
            tally.add(f"share/{source}", len(groups[i]) * (sources[i] == source), len(groups[i]))
        tally.add("completion_length", sum(y != IGNORE for row in groups[i] for y in row.labels), len(groups[i]))
    if set(sources) == {"dataset"} and not all(map(layout.is_plain, batches)):
        return batches
    rows = [row for group in groups for row in group]
    return [collate(layout, group) for group in group_by_length(rows, len(batches))]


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
