"""The divergence from a teacher that gives only its likeliest tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .divergences import Divergence, row_sum, value_and_gradient
from .rows import Block, Student, even_blocks
from .targets import Targets

_LEAST_TAIL = 1e-7  # What rounding can hide of one minus a sum. A tail of 0 would make reverse KL infinite.


@dataclass(frozen=True)
class TopK(Targets, Block):
    """`ids` and `log_probs` are `[tokens, k]`, the likeliest first. `width` is that of the teacher's head.

    With `tail`, all the other tokens share one more bucket. Without it, both models are renormalised over the k.
    """

    ids: Tensor
    log_probs: Tensor
    width: int
    tail: bool = True
    log_tail: Tensor | None = None  # `[tokens, 1]`, from a teacher whose whole distribution was at hand.
    is_ranked: bool = True  # False if each id is only the target itself.

    def part(self, targets: slice) -> "TopK":
        log_tail = None if self.log_tail is None else self.log_tail[targets]
        return replace(self, ids=self.ids[targets], log_probs=self.log_probs[targets], log_tail=log_tail)

    @property
    def vocab(self) -> int:
        return self.width

    def has_broken_states(self) -> Tensor:
        return self.log_probs.amax(-1).isfinite().all().logical_not()

    def blocks(self, count: int, size: int) -> Iterator[tuple[slice, Block]]:
        return ((rows, self.part(rows)) for rows in even_blocks(count, size))

    def likeliest(self, count: int, vocab: int, device: torch.device) -> Tensor:
        first = self.ids[:, 0].long().cpu()
        return first.where((first < vocab) & self.is_ranked, -1)

    def targets_log_probs(self) -> Tensor:
        return self.log_probs[:, 0] if self.ids.shape[1] == 1 else super().targets_log_probs()

    def compare(self, divergence: Divergence, student: Student, piece: slice) -> tuple[Tensor, Tensor, Tensor]:
        if divergence.temperature != 1:
            raise ValueError(
                "The top k cannot be softened, since the rest is not known. Set `distill_temperature` to 1."
            )
        value, gradient = top_k_divergence(divergence, student.logits, self.part(piece))
        return value[:, 0], student.logits.argmax(-1) == self.ids[piece, 0].to(value.device), gradient


def top_k_divergence(divergence: Divergence, logits: Tensor, teacher: TopK) -> tuple[Tensor, Tensor]:
    """The divergence `[rows, 1]` over the buckets, and its gradient in the student's `logits`, `[rows, vocab]`."""
    vocab = logits.shape[1]
    # An id beyond the student's head points at an extra column, which holds no probability.
    ids, rest = teacher.ids.to(logits.device).clamp(max=vocab), F.pad(logits, (0, 1), value=-math.inf)
    top = rest.gather(1, ids)
    rest.scatter_(1, ids, -math.inf)
    tail = rest.logsumexp(-1, keepdim=True)
    if not teacher.tail:  # It stays where the student has none of the k. Alone, it gives that position no loss.
        tail.masked_fill_((ids < vocab).any(-1, keepdim=True), -math.inf)

    log_p = teacher.log_probs.to(logits)
    teachers_tail = (1 - row_sum(log_p.exp())).clamp_min(_LEAST_TAIL).log()
    if teacher.log_tail is not None:
        teachers_tail = teacher.log_tail.to(logits)
    empty = torch.cat([ids == vocab, tail == -math.inf], 1)
    log_p = torch.cat([log_p, teachers_tail], 1).masked_fill(empty, -math.inf).log_softmax(-1)
    log_q = torch.cat([top, tail], 1).log_softmax(-1)
    value, by_bucket = value_and_gradient(divergence, log_q.exp(), log_q, log_p)

    # The tail's gradient is shared among its tokens in proportion to the student's probabilities.
    gradient = rest.sub_(tail.nan_to_num(neginf=math.inf)).exp_().mul_(by_bucket[:, -1:])
    return value, gradient.scatter_(1, ids, by_bucket[:, :-1])[:, :vocab]
