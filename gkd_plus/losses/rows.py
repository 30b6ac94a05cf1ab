"""The row part of the loss in plain torch: softmaxes, terms and gradient for a block of logits."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .divergences import Divergence, row_sum, value_and_gradient, weighted

STATS = ("divergence", "cross_entropy", "entropy", "top1_agreement", "accuracy")
_CPU_ELEMENTS = 1 << 19  # Few enough logits at a time that the temporaries stay in cache.
_GPU_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output: multiply by `scale`, then soft-cap at `softcap`."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        logits = raw if self.scale == 1 else raw * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def at_temperature(self, temperature: float) -> "Squash":
        """The same, and then divided by `temperature`."""
        return Squash(self.scale / temperature, self.softcap and self.softcap / temperature)


@dataclass(frozen=True)
class RowLoss:
    """A token's loss is `distill_weight * divergence + its own ce weight * cross-entropy`."""

    divergence: Divergence = field(default_factory=Divergence)
    distill_weight: float = 1.0
    student_squash: Squash = Squash()
    gradient_scale: float | None = None  # None computes no gradient.


def even_blocks(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


class Student(NamedTuple):
    """A few of the student's rows, each `[rows, vocab]`."""

    logits: Tensor
    log_q: Tensor
    q: Tensor


class Block:
    """What a teacher says about one block of the student's targets."""

    def pieces(self, count: int, most: int) -> list[slice]:
        """Of its `count` targets, with about `most` in each."""
        return even_blocks(count, most)

    def compare(self, divergence: Divergence, student: Student, piece: slice) -> tuple[Tensor, Tensor, Tensor]:
        """For one of its `pieces`: the divergence `[rows]`, the agreement `[rows]`, and the gradient.

        The divergence is not yet scaled by the temperature, and the gradient is in the student's softened logits.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Logits(Block):
    """`raw` is `[rows, vocab]`, over the student's own columns. This is the block that the Triton kernel takes."""

    raw: Tensor
    squash: Squash = Squash()

    def log_probs(self) -> Tensor:
        return self.squash(widened(self.raw)).log_softmax(-1)

    def compare(self, divergence: Divergence, student: Student, piece: slice) -> tuple[Tensor, Tensor, Tensor]:
        (logits, log_q, q), heat = student, divergence.temperature
        target = self.squash(self.raw[piece].to(logits.dtype))
        # The two peaks add up only if they are in one place. This is several times quicker than two argmaxes.
        agreement = (logits + target).amax(-1) == logits.amax(-1) + target.amax(-1)
        if heat != 1:
            log_q, target = (logits / heat).log_softmax(-1), target / heat
            q = log_q.exp()
        value, gradient = value_and_gradient(divergence, q, log_q, target.log_softmax(-1))
        return value[:, 0], agreement, gradient


def _few(logits: Tensor) -> int:
    return max(1, (_CPU_ELEMENTS if logits.is_cpu else _GPU_ELEMENTS) // logits.shape[1])


def labels_log_probs(raw: Tensor, squash: Squash, labels: Tensor) -> Tensor:
    """`[rows]`"""
    parts = zip(raw.split(_few(raw)), labels.split(_few(raw)), strict=True)
    return torch.cat([squash(widened(part)).log_softmax(-1).gather(1, own[:, None])[:, 0] for part, own in parts])


def torch_rows(
    loss: RowLoss, student: Tensor, teacher: Block | None, labels: Tensor | None, ce_weights: Tensor | None
) -> Tensor:
    """Return `STATS` as `[rows, 5]`, and overwrite the raw logits `student` with the gradient of the loss.

    `labels` and `ce_weights` are `[rows]`, or both None for no cross-entropy and no accuracy.
    """
    step = _few(student)
    stats = student.new_zeros(len(student), len(STATS), dtype=torch.promote_types(student.dtype, torch.float32))
    for rows in (teacher or Block()).pieces(len(student), step):
        ce = [None if x is None else x[rows] for x in (labels, ce_weights)]
        _few_rows(loss, stats[rows], student[rows], teacher, rows, *ce)
    return stats


def _few_rows(
    loss: RowLoss,
    stats: Tensor,
    student: Tensor,
    teacher: Block | None,
    piece: slice,
    labels: Tensor | None = None,
    ce_weights: Tensor | None = None,
) -> None:
    logits = loss.student_squash(student.to(stats.dtype))
    log_q = logits.log_softmax(-1)
    q = log_q.exp()
    gradient, heat = None, loss.divergence.temperature
    if teacher is not None:
        value, stats[:, 3], gradient = teacher.compare(loss.divergence, Student(logits, log_q, q), piece)
        stats[:, 0] = value.clamp_min(0) * heat**2
        if loss.distill_weight * heat != 1:
            gradient *= loss.distill_weight * heat
    if gradient is None or loss.distill_weight == 0:
        gradient = torch.zeros_like(q)
    if labels is not None and ce_weights is not None:
        labels, ce_weights = labels[:, None], ce_weights[:, None].to(stats.dtype)
        stats[:, 1:2] = -log_q.gather(1, labels)
        stats[:, 4:] = logits.gather(1, labels) == logits.amax(-1, keepdim=True)
        gradient.addcmul_(q, ce_weights).scatter_add_(1, labels, -ce_weights)
    stats[:, 2:3] = -row_sum(weighted(q, log_q))
    if loss.gradient_scale is not None:
        if loss.student_squash.softcap is not None:
            gradient *= 1 - (logits / loss.student_squash.softcap) ** 2
        torch.mul(gradient, loss.gradient_scale * loss.student_squash.scale, out=student)
