"""The divergence from a teacher with another tokenizer: both models' probabilities are summed into shared cells."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .divergences import TINY, Divergence, value_and_gradient
from .rows import Block, Logits, Student
from .targets import Projection, Targets

# What is left of a split cell is a difference. So much of the cell always stays, or rounding would decide its value.
_LEAST_REST = 1e-5


@dataclass(frozen=True)
class Path:
    """The tokens with which one model writes a chunk."""

    ids: Sequence[int]
    first_cell: int  # That of `ids[0]`.
    endings: Sequence[np.ndarray]  # For each position, the tokens that would write all the rest of the chunk there.


@dataclass(frozen=True)
class Split:
    """Gives a chunk's own text a cell, which takes its probability out of `cell` and out of each path's first."""

    cell: int
    paths: tuple[Path, Path]  # The student's and the teacher's.


@dataclass(frozen=True)
class Chunk:
    """A piece of text that starts and ends between two tokens of both models."""

    start: int  # The first of the student's targets.
    table: int = 0  # Which of the maps from tokens to cells applies.
    split: Split | None = None
    ruled_out: np.ndarray | None = None  # Cells that both sides leave out.

    def size(self, side: int) -> int:
        """How many positions the loss reads of the student (0) or the teacher (1)."""
        return 1 if self.split is None else len(self.split.paths[side].ids)


@dataclass(frozen=True)
class Pooling:
    """How the student's `targets` meet the teacher's, which are those of the `chunks`, one after another.

    `tables` are the student's and the teacher's, each `[tables, vocab]`, and hold a token's cell. A token that is
    left out has the number `cells`.
    """

    chunks: Sequence[Chunk]
    targets: int
    tables: tuple[Tensor, Tensor]
    cells: int

    @property
    def teachers_starts(self) -> list[int]:
        """Of each chunk, and then the end."""
        return [0, *accumulate(chunk.size(1) for chunk in self.chunks)]

    def blocks(self, most: int) -> list[slice]:
        """Of the student's targets, with about `most` positions on either side. No chunk lies in two of them."""
        costs, inside = [1] * self.targets, set[int]()
        for chunk in self.chunks:
            costs[chunk.start] += max(0, chunk.size(1) - chunk.size(0))
            inside.update(range(chunk.start + 1, chunk.start + chunk.size(0)))
        edges, used = [0], 0
        for index, cost in enumerate(costs):
            if used >= most and index not in inside:
                edges.append(index)
                used = 0
            used += cost
        return [slice(start, stop) for start, stop in pairwise([*edges, self.targets]) if stop > start]

    def part(self, block: slice) -> tuple["Pooling", slice]:
        """One of the `blocks`, and the teacher's targets that belong to it."""
        first, past = (bisect_left(self.chunks, edge, key=lambda c: c.start) for edge in (block.start, block.stop))
        chunks = [replace(chunk, start=chunk.start - block.start) for chunk in self.chunks[first:past]]
        starts = self.teachers_starts
        return replace(self, chunks=chunks, targets=block.stop - block.start), slice(starts[first], starts[past])


@dataclass(frozen=True)
class Pooled(Targets):
    """The logits of a teacher with another tokenizer, for targets of its own, and how those meet the student's."""

    logits: Projection
    pooling: Pooling

    @property
    def vocab(self) -> int:
        return self.pooling.tables[0].shape[1]

    @property
    def bytes_a_token(self) -> int:
        return self.logits.bytes_a_token

    def has_broken_states(self) -> Tensor:
        return self.logits.has_broken_states()

    def prepared(self, vocab: int, device: torch.device) -> Self:
        """Cut to the teacher's own columns, whatever the student's `vocab`."""
        return replace(self, logits=self.logits.prepared(self.pooling.tables[1].shape[1], device))

    def blocks(self, count: int, size: int) -> Iterator[tuple[slice, Block]]:
        for rows in self.pooling.blocks(size):
            pooling, own = self.pooling.part(rows)
            raw = self.logits.hidden.new_empty(own.stop - own.start, self.logits.vocab)
            raw = self.logits.raw_logits(own, raw) if len(raw) else raw
            yield rows, _PooledBlock(Logits(raw, self.logits.squash), pooling)

    def kept(self, heads: dict[str, Any]) -> Self:
        return replace(self, logits=self.logits.kept(heads))


@dataclass(frozen=True)
class _PooledBlock(Block):
    logits: Logits  # For the teacher's own targets, over its own columns.
    pooling: Pooling

    def pieces(self, count: int, most: int) -> list[slice]:
        return self.pooling.blocks(most)

    def compare(self, divergence: Divergence, student: Student, piece: slice) -> tuple[Tensor, Tensor, Tensor]:
        (pooling, own), heat = self.pooling.part(piece), divergence.temperature
        teacher = self.logits.squash(self.logits.raw[own].to(student.logits.dtype))
        return pooled_divergence(divergence, student.logits / heat, teacher / heat, pooling)


def pooled_divergence(
    divergence: Divergence, student: Tensor, teacher: Tensor, pooling: Pooling
) -> tuple[Tensor, Tensor, Tensor]:
    """From both models' softened logits: the divergence `[rows]`, the agreement `[rows]`, and the gradient.

    A chunk's divergence stands at its first position.
    """
    values, agreement = student.new_zeros(2, len(student))
    if not pooling.chunks:
        return values, agreement, torch.zeros_like(student)
    starts = [chunk.start for chunk in pooling.chunks]
    log_p = _log_masses(teacher.softmax(-1), pooling.teachers_starts[:-1], pooling, side=1).log_softmax(-1)
    with torch.enable_grad():
        student = student.detach().requires_grad_()
        log_masses = _log_masses(student.softmax(-1), starts, pooling, side=0)
    log_q, at = log_masses.detach().log_softmax(-1), _indices(starts, student)
    agreement[at] = (log_q.argmax(-1) == log_p.argmax(-1)).to(agreement)
    value, by_cell = value_and_gradient(divergence, log_q.exp(), log_q, log_p)
    values[at] = value[:, 0]
    return values, agreement, torch.autograd.grad(log_masses, student, by_cell)[0]


def _indices(values: Sequence[int] | np.ndarray, like: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=torch.long).to(like.device, non_blocking=like.is_cuda)


def _log_masses(probs: Tensor, starts: list[int], pooling: Pooling, side: int) -> Tensor:
    """`[chunks, cells + 1]`, not normalised. The last column is for a split chunk's own text."""
    chunks, own_text, left_out = pooling.chunks, pooling.cells + 1, pooling.cells
    cells = pooling.tables[side].to(probs.device)[_indices([chunk.table for chunk in chunks], probs)]
    masses = probs.new_zeros(len(chunks), pooling.cells + 2)
    masses = masses.scatter_add(1, cells, probs.index_select(0, _indices(starts, probs)))
    if splits := {index: chunk.split for index, chunk in enumerate(chunks) if chunk.split}:
        paths = [split.paths[side] for split in splits.values()]
        at_once, in_pieces = _chances(probs, [starts[index] for index in splits], paths)
        columns = [*(s.cell for s in splits.values()), *(path.first_cell for path in paths), *[own_text] * len(paths)]
        places = _indices([*splits] * 3, probs), _indices(columns, probs)
        moved = torch.cat([-at_once, -in_pieces, at_once + in_pieces])
        masses = (masses * (1 + _LEAST_REST)).index_put(places, moved, accumulate=True)
    log_masses = torch.cat([masses[:, :left_out], masses[:, own_text:]], 1).clamp_min(TINY).log()
    if out := {index: chunk.ruled_out for index, chunk in enumerate(chunks) if chunk.ruled_out is not None}:
        rows = np.repeat(list(out), [len(each) for each in out.values()])
        places = _indices(rows, probs), _indices(np.concatenate(list(out.values())), probs)
        log_masses = log_masses.index_put(places, log_masses.new_full((), -math.inf))
    return log_masses


def _chances(probs: Tensor, starts: list[int], paths: list[Path]) -> tuple[Tensor, Tensor]:
    """The probability that a model goes on with each path's text: in one token, and by way of the path's first."""
    longest = max(len(path.ids) for path in paths)
    places, slots = [], []  # Each wanted probability's place in `probs`, and the sum that it goes to.
    for number, (start, path) in enumerate(zip(starts, paths, strict=True)):
        for position, (token, endings) in enumerate(zip(path.ids, path.endings, strict=True)):
            slot = 2 * (number * longest + position)
            places.append((start + position) * probs.shape[1] + np.append(token, endings))
            slots.append(np.append(slot, np.full(len(endings), slot + 1)))
    wanted = probs.flatten().index_select(0, _indices(np.concatenate(places), probs))
    sums = probs.new_zeros(len(paths) * longest * 2).index_add(0, _indices(np.concatenate(slots), probs), wanted)
    goes_on, ends = sums.view(len(paths), longest, 2).unbind(-1)
    gets_there = F.pad(goes_on.clamp_min(TINY).log().cumsum(1)[:, :-1], (1, 0)).exp()
    chances = gets_there * ends
    return chances[:, 0], chances[:, 1:].sum(1)
