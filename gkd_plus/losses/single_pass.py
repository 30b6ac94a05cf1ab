"""The single-pass head loss: project a block of tokens, and take its gradient while its logits exist."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from .divergences import Divergence
from .kernel_choice import choose_rows
from .products import add_product, project_back
from .rows import STATS, Logits, RowLoss, even_blocks, labels_log_probs
from .targets import Projection, Targets, autocasts

_CPU_BLOCK_BYTES = 208 << 20  # For the student's and the teacher's logits together.
GPU_BLOCK_BYTES = 1200 << 20  # About 2,000 tokens of a 152k vocabulary in bf16, enough to fill the tensor cores.
_FP16_LIFT = 256.0  # The loss scale is not known until backward, so small fp16 gradients are lifted by this.


# The weights of a block's cross-entropies, from its place among the targets and its labels' log-probabilities.
Weigher = Callable[[slice, Tensor], Tensor]


def single_pass_loss(
    student: Projection,
    teacher: Targets | None,
    divergence: Divergence,
    distill_weight: float = 1.0,
    labels: Tensor | None = None,
    ce_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss summed over tokens, over the columns that both heads have, and statistics as `[tokens, 5]`.

    Those are each token's divergence, cross-entropy, entropy, agreement with the teacher, and accuracy.
    """
    if teacher is not None and teacher.shares():
        return _for_each_teacher(student, teacher, divergence, distill_weight, labels, ce_weights)
    loss = RowLoss(divergence, distill_weight, student.squash, 1.0 if torch.is_grad_enabled() else None)
    vocab = teacher.vocab if teacher else student.vocab
    return _SinglePass.apply(student.hidden, student.weight, student.bias, teacher, loss, labels, ce_weights, vocab)


def weighted_log_probs(student: Projection, vocab: int, labels: Tensor, weigher: Weigher) -> tuple[Tensor, Tensor]:
    """As `single_pass_loss` with no teacher, over the first `vocab` columns. No gradient passes through the weights."""
    loss = RowLoss(Divergence(), 0.0, student.squash, gradient_scale=1.0 if torch.is_grad_enabled() else None)
    return _SinglePass.apply(student.hidden, student.weight, student.bias, None, loss, labels, weigher, vocab)


@torch.no_grad()
def log_prob_blocks(whole: Targets, vocab: int, count: int, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """A few of the `count` tokens' log-probabilities at a time, over the first `vocab` columns."""
    whole = whole.prepared(vocab, device)
    size = max(1, _block_size(count, whole.bytes_a_token, device) // 4)  # They are widened to fp32, and copied.
    with _without_autocast(device):
        yield from ((rows, cast(Logits, block).log_probs()) for rows, block in whole.blocks(count, size))


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if autocasts(device) else nullcontext()


def _for_each_teacher(
    student: Projection, teachers: Targets, divergence: Divergence, weight: float, *ce: Tensor | None
) -> tuple[Tensor, Tensor]:
    totals, stats, order = [], [], []
    for indices, targets in teachers.shares().values():
        order.append(indices.to(student.hidden.device))
        own = replace(student, hidden=student.hidden[order[-1]])
        total, each = single_pass_loss(
            own, targets, divergence, weight, *(x if x is None else x[order[-1]] for x in ce)
        )
        totals.append(total)
        stats.append(each)
    return torch.stack(totals).sum(), torch.cat(stats)[torch.cat(order).argsort()]


def _block_size(count: int, bytes_a_token: int, device: torch.device) -> int:
    most = max(1, (_CPU_BLOCK_BYTES if device.type == "cpu" else GPU_BLOCK_BYTES) // bytes_a_token)
    tokens = max(1, count)
    return math.ceil(tokens / math.ceil(tokens / most))


class _SinglePass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        teacher: Targets | None,
        loss: RowLoss,
        labels: Tensor | None,
        weights: Tensor | Weigher | None,
        vocab: int,
    ) -> tuple[Tensor, Tensor]:
        student = Projection(hidden, weight, bias)
        vocab = min(student.vocab, vocab)
        student, teacher = student.prepared(vocab, hidden.device), teacher and teacher.prepared(vocab, hidden.device)
        most = _block_size(
            len(hidden), student.bytes_a_token + (teacher.bytes_a_token if teacher else 0), hidden.device
        )
        blocks = teacher.blocks(len(hidden), most) if teacher else ((x, None) for x in even_blocks(len(hidden), most))
        wide = torch.promote_types(student.hidden.dtype, torch.float32)
        needed = [need and loss.gradient_scale is not None for need in ctx.needs_input_grad[:3]]
        ctx.lift = _FP16_LIFT if student.hidden.dtype == torch.float16 else 1.0
        loss = replace(loss, gradient_scale=ctx.lift if any(needed) else None)
        inputs = (hidden, weight, bias)
        grads = [torch.zeros_like(x, dtype=wide) if need else None for x, need in zip(inputs, needed, strict=True)]  # type: ignore[arg-type]
        buffer = student.hidden.new_empty(0, vocab)
        stats = hidden.new_empty(len(hidden), len(STATS), dtype=wide)
        ce_weights = stats.new_empty(len(hidden)) if callable(weights) else weights

        with _without_autocast(hidden.device):
            for rows, target in blocks:
                if len(buffer) < (size := len(student.hidden[rows])):
                    buffer = buffer.new_empty(size, vocab)
                block = student.raw_logits(rows, buffer)
                row_part = choose_rows(loss, block, target, labels is not None)
                if callable(weights) and labels is not None and ce_weights is not None:
                    ce_weights[rows] = weights(rows, labels_log_probs(block, loss.student_squash, labels[rows]))
                ce = [None if x is None else x[rows] for x in (labels, ce_weights)]
                stats[rows] = row_part(loss, block, target, *ce)  # `block` now holds the gradient.
                if grads[0] is not None and student.weight is None:
                    grads[0][rows, :vocab] = block
                elif grads[0] is not None and student.weight is not None:
                    grads[0][rows] = project_back(block, student.weight)
                if grads[1] is not None:
                    add_product(grads[1][:vocab], block.T, student.hidden[rows])
                if grads[2] is not None:
                    grads[2][:vocab] += block.sum(0, dtype=wide)

        total = stats[:, 0].sum() * loss.distill_weight if loss.distill_weight else stats.new_zeros(())
        if ce_weights is not None:
            total += torch.where(ce_weights == 0, 0, stats[:, 1] * ce_weights).sum()
        ctx.save_for_backward(*grads)
        ctx.mark_non_differentiable(stats)
        return total, stats

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if grad is None else grad * (outer / ctx.lift) for grad in ctx.saved_tensors]
        return *grads, None, None, None, None, None
