"""The row part of the loss as one Triton kernel, with the contract of `rows.torch_rows`.

One program takes one row and sweeps it three times: for the softmax normalisers, for the sums, and to write the
gradient over the student's logits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .divergences import TINY
from .rows import STATS, Logits, RowLoss

_TINY = tl.constexpr(TINY)
_LOWEST = tl.constexpr(-3e38)  # A finite running maximum avoids (-inf) - (-inf).


@triton.jit
def _logits(row: tl.tensor, columns: tl.tensor, vocab: int, scale: float, CAP: tl.constexpr) -> tl.tensor:
    x = tl.load(row + columns, mask=columns < vocab, other=0.0).to(tl.float32) * scale
    if CAP > 0:
        x = CAP * (2 * tl.sigmoid(2 * x / CAP) - 1)
    return tl.where(columns < vocab, x, -float("inf"))


@triton.jit
def _weighted(probs: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.where(probs == 0, 0.0, probs * values)


@triton.jit
def _terms(log_q: tl.tensor, log_p: tl.tensor, share: float, KIND: tl.constexpr) -> tuple:
    """Each column's part of the value, and q * d(value)/dq."""
    q, p = tl.exp(log_q), tl.exp(log_p)
    mix = tl.maximum(q + share * (p - q), _TINY)
    if KIND == "forward_kl":
        value, pull = _weighted(p, log_p - log_q), -p
    elif KIND == "reverse_kl":
        value = _weighted(q, log_q - log_p)
        pull = value
    elif KIND == "tvd":
        value, pull = tl.abs(q - p) / 2, tl.where(q > p, q, tl.where(q < p, -q, 0.0)) / 2
    elif KIND == "jsd":
        pull = (1 - share) * _weighted(q, log_q - tl.log(mix))
        value = pull + share * _weighted(p, log_p - tl.log(mix))
    elif KIND == "skew_kl":
        value, pull = _weighted(p, log_p - tl.log(mix)), (share - 1) * q * (p / mix)
    else:
        tl.static_assert(KIND == "skew_reverse_kl")
        value = _weighted(q, log_q - tl.log(mix))
        pull = value + (share - 1) * q * (q / mix)
    return value, pull


@triton.jit
def row_kernel(
    student: tl.tensor,
    teacher: tl.tensor,
    labels: tl.tensor,
    ce_weights: tl.tensor,
    stats: tl.tensor,
    vocab: int,
    student_scale: float,
    teacher_scale: float,
    heat: float,
    share: float,
    distill_weight: float,
    gradient_scale: float,
    KIND: tl.constexpr,
    STUDENT_CAP: tl.constexpr,
    TEACHER_CAP: tl.constexpr,
    CE: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    student += row * vocab
    teacher += row * vocab
    lanes = tl.arange(0, BLOCK)

    s_max = tl.full((), _LOWEST, tl.float32)
    t_max, both_max = s_max, s_max
    s_sum = tl.zeros((), tl.float32)
    soft_sum, t_sum = s_sum, s_sum
    for start in range(0, vocab, BLOCK):
        s = _logits(student, start + lanes, vocab, student_scale, STUDENT_CAP)
        t = _logits(teacher, start + lanes, vocab, teacher_scale, TEACHER_CAP)
        s_peak, t_peak = tl.maximum(s_max, tl.max(s)), tl.maximum(t_max, tl.max(t))
        s_sum = s_sum * tl.exp(s_max - s_peak) + tl.sum(tl.exp(s - s_peak))
        soft_sum = soft_sum * tl.exp((s_max - s_peak) / heat) + tl.sum(tl.exp((s - s_peak) / heat))
        t_sum = t_sum * tl.exp((t_max - t_peak) / heat) + tl.sum(tl.exp((t - t_peak) / heat))
        s_max, t_max, both_max = s_peak, t_peak, tl.maximum(both_max, tl.max(s + t))
    s_norm, soft_norm, t_norm = tl.log(s_sum), tl.log(soft_sum), tl.log(t_sum)

    label = -1
    ce_weight = 0.0
    if CE:
        label, ce_weight = tl.load(labels + row), tl.load(ce_weights + row)
    value = tl.zeros((), tl.float32)
    pull_sum, entropy, cross_entropy, accuracy = value, value, value, value
    for start in range(0, vocab, BLOCK):
        s = _logits(student, start + lanes, vocab, student_scale, STUDENT_CAP) - s_max
        t = _logits(teacher, start + lanes, vocab, teacher_scale, TEACHER_CAP) - t_max
        part, pull = _terms(s / heat - soft_norm, t / heat - t_norm, share, KIND)
        value += tl.sum(part)
        pull_sum += tl.sum(pull)
        entropy -= tl.sum(_weighted(tl.exp(s - s_norm), s - s_norm))
        cross_entropy -= tl.sum(tl.where(start + lanes == label, s - s_norm, 0.0))
        accuracy += tl.sum(tl.where((start + lanes == label) & (s == 0), 1.0, 0.0))
    value += (s_norm + t_norm) * 0  # Carries a NaN logit past the floor on the mixture.
    tl.store(stats + row * 5, tl.where(value < 0, 0.0, value) * heat * heat)
    tl.store(stats + row * 5 + 1, cross_entropy)
    tl.store(stats + row * 5 + 2, entropy)
    tl.store(stats + row * 5 + 3, (both_max == s_max + t_max).to(tl.float32))
    tl.store(stats + row * 5 + 4, accuracy)

    if GRADIENT:
        for start in range(0, vocab, BLOCK):
            columns = start + lanes
            s = _logits(student, columns, vocab, student_scale, STUDENT_CAP)
            t = _logits(teacher, columns, vocab, teacher_scale, TEACHER_CAP)
            log_q = (s - s_max) / heat - soft_norm
            _, pull = _terms(log_q, (t - t_max) / heat - t_norm, share, KIND)
            gradient = tl.where(distill_weight == 0, 0.0, (pull - tl.exp(log_q) * pull_sum) * distill_weight * heat)
            gradient += ce_weight * (tl.exp(s - s_max - s_norm) - (columns == label).to(tl.float32))
            if STUDENT_CAP > 0:
                gradient *= 1 - (s / STUDENT_CAP) * (s / STUDENT_CAP)
            gradient *= gradient_scale * student_scale
            tl.store(student + columns, gradient.to(student.dtype.element_ty), mask=columns < vocab)


def triton_rows(
    loss: RowLoss, student: Tensor, teacher: Logits, labels: Tensor | None, ce_weights: Tensor | None
) -> Tensor:
    """See `rows.torch_rows`. All tensors must be contiguous."""
    rows, vocab = student.shape
    stats = student.new_empty(rows, len(STATS), dtype=torch.float32)
    block = min(4096, triton.next_power_of_2(vocab))
    with torch.cuda.device_of(student):
        row_kernel[(rows,)](
            student,
            teacher.raw,
            labels,
            ce_weights,
            stats,
            vocab,
            float(loss.student_squash.scale),
            float(teacher.squash.scale),
            float(loss.divergence.temperature),
            float(loss.divergence.formula.teacher_share(loss.divergence)),
            float(loss.distill_weight),
            float(loss.gradient_scale or 1),
            KIND=loss.divergence.kind,
            STUDENT_CAP=float(loss.student_squash.softcap or 0),
            TEACHER_CAP=float(teacher.squash.softcap or 0),
            CE=labels is not None,
            GRADIENT=loss.gradient_scale is not None,
            BLOCK=block,
            num_warps=max(1, block // 256),
        )
    return stats
