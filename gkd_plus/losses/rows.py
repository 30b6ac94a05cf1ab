"""The row part of the loss in plain torch: softmaxes, terms and gradient for a block of logits."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .divergences import Divergence, row_sum, value_and_gradient, weighted
from .pooled import PooledLogits, pooled_divergence
from .top_k import TopK, top_k_divergence

STATS = ("divergence", "cross_entropy", "entropy", "top1_agreement", "accuracy")
_CPU_ELEMENTS = 1 << 19  # Few enough logits at a time that the temporaries stay in cache.
_GPU_ELEMENTS = 1 << 25

Target = Tensor | TopK | PooledLogits  # What a teacher says about one block.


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
    teacher_squash: Squash = Squash()
    gradient_scale: float | None = None  # None computes no gradient.


def even_blocks(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _few(logits: Tensor) -> int:
    return max(1, (_CPU_ELEMENTS if logits.is_cpu else _GPU_ELEMENTS) // logits.shape[1])


def labels_log_probs(raw: Tensor, squash: Squash, labels: Tensor) -> Tensor:
    """`[rows]`"""
    parts = zip(raw.split(_few(raw)), labels.split(_few(raw)), strict=True)
    return torch.cat([squash(widened(part)).log_softmax(-1).gather(1, own[:, None])[:, 0] for part, own in parts])


def torch_rows(
    loss: RowLoss, student: Tensor, teacher: Target | None, labels: Tensor | None, ce_weights: Tensor | None
) -> Tensor:
    """Return `STATS` as `[rows, 5]`, and overwrite the raw logits `student` with the gradient of the loss.

    `labels` and `ce_weights` are `[rows]`, or both None for no cross-entropy and no accuracy.
    """
    step = _few(student)
    stats = student.new_zeros(len(student), len(STATS), dtype=torch.promote_types(student.dtype, torch.float32))
    for rows in teacher.pooling.blocks(step) if isinstance(teacher, PooledLogits) else even_blocks(len(student), step):
        ce = [None if x is None else x[rows] for x in (labels, ce_weights)]
        _few_rows(loss, stats[rows], student[rows], None if teacher is None else teacher[rows], *ce)
    return stats


def _few_rows(
    loss: RowLoss,
    stats: Tensor,
    student: Tensor,
    teacher: Target | None = None,
    labels: Tensor | None = None,
    ce_weights: Tensor | None = None,
) -> None:
    logits = loss.student_squash(student.to(stats.dtype))
    log_q = logits.log_softmax(-1)
    q = log_q.exp()
    gradient, heat = None, loss.divergence.temperature
    if isinstance(teacher, TopK):
        stats[:, :1], gradient = top_k_divergence(loss.divergence, logits, teacher)
        stats[:, 0].clamp_min_(0)
        stats[:, 3] = logits.argmax(-1) == teacher.ids[:, 0].to(logits.device)
        gradient *= loss.distill_weight
    elif isinstance(teacher, PooledLogits):
        target = loss.teacher_squash(teacher.logits.to(stats.dtype)) / heat
        value, stats[:, 3], gradient = pooled_divergence(loss.divergence, logits / heat, target, teacher.pooling)
        stats[:, 0] = value.clamp_min(0) * heat**2
        gradient *= loss.distill_weight * heat
    elif teacher is not None:
        target = loss.teacher_squash(teacher.to(stats.dtype))
        # The two peaks add up only if they are in one place. This is several times quicker than two argmaxes.
        stats[:, 3] = (logits + target).amax(-1) == logits.amax(-1) + target.amax(-1)
        if heat == 1:
            value, gradient = value_and_gradient(loss.divergence, q, log_q, target.log_softmax(-1))
        else:
            soft = (logits / heat).log_softmax(-1)
            value, gradient = value_and_gradient(loss.divergence, soft.exp(), soft, (target / heat).log_softmax(-1))
        stats[:, :1] = value.clamp_min(0) * heat**2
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
