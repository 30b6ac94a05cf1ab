"""Rows laid end to end, of which each rank of a group runs one slice."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.distributed import on_all_ranks
from ..losses.functional import IGNORE
from ..models.fast.ulysses import SliceOfRows, Ulysses
from ..types import Packed, Places, Row, to_device
from .flat import SharedPrefixLayout, flat_predictors
from .packing import packed


@dataclass(frozen=True, kw_only=True)
class SplitLayout(SharedPrefixLayout):
    """It splits the rows that a group shares. Any others, such as those of an evaluation, run whole.

    A student keeps the targets that its slice predicts. A teacher `gathers` its final states, and so scores all
    targets, as every teacher does.
    """

    ulysses: Ulysses
    gathers: bool

    def pack(self, rows: Sequence[Row]) -> Packed:
        if obstacle := self.model.verdict.obstacle_to_splitting:
            message = f"`sequence_parallel_size` cannot split the {self.model.role}'s rows: {obstacle}. Leave it out."
            raise on_all_ranks(ValueError(message))
        if all(row.shared_by == 1 for row in rows):
            return super().pack(rows)
        ids, group = [row.input_ids for row in rows], self.ulysses.group
        if lacking := -sum(map(len, ids)) % group.size():  # The slices must be of one length.
            ids.append([0] * lacking)
        flat = SliceOfRows(self.model.rows(list(map(len, ids)), openings=[]), self.ulysses)
        inputs, predictors = self.model.inputs(flat, ids), flat_predictors(rows, flat.rest)
        places = [own[index] for row, own in zip(rows, predictors, strict=True) for index in row.supervised]
        edges = [bisect_left(places, flat.length * rank) for rank in range(group.size() + 1)]
        share = slice(edges[group.rank()], edges[group.rank() + 1])
        in_slice = [range(own.start - flat.start, own.stop - flat.start) for own in predictors]
        if not self.gathers:
            own_rows = [_with_targets_in(row, own, flat.length) for row, own in zip(rows, in_slice, strict=True)]
            return replace(packed(own_rows, inputs, in_slice, flat.length, self.model.device), share=share)
        whole = packed(rows, inputs, in_slice, flat.length, self.model.device)
        indices = to_device([place - flat.start for place in places[share]], self.model.device, torch.long)
        counts = [end - start for start, end in pairwise(edges)]
        return replace(whole, places={"layers": _PlacesOnAllRanks(indices, flat.length, counts, group)})


def _with_targets_in(row: Row, predictors: range, length: int) -> Row:
    labels = [label if 0 <= place < length else IGNORE for label, place in zip(row.labels, predictors, strict=True)]
    return replace(row, labels=labels)


@dataclass(frozen=True)
class _PlacesOnAllRanks(Places):
    counts: list[int]
    group: dist.ProcessGroup

    def select(self, values: Tensor) -> Tensor:
        own = super().select(values)
        parts = [own.new_zeros(max(1, *self.counts), own.shape[1]) for _ in self.counts]
        dist.all_gather(parts, torch.cat([own, parts[0][len(own) :]]), self.group)
        return torch.cat([part[:count] for part, count in zip(parts, self.counts, strict=True)])
