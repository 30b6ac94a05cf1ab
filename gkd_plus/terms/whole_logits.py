"""A subclass's own `generalized_jsd_loss`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..losses.functional import IGNORE
from ..types import WHOLE_LOGITS, OverTargets, Packed, Scores, Stats


@dataclass
class WholeLogitsTerm(OverTargets):
    """Calls `function` as TRL does, with both models' `[rows, length, vocab]` logits. Both need the same padding."""

    function: Callable[..., Tensor]
    beta: float = 0.5
    weight: float = 1.0

    reads = needs = frozenset({WHOLE_LOGITS})

    def __call__(self, student: Scores, teacher: Scores, packed: Packed, count: float) -> tuple[Tensor, Stats]:
        ours, theirs = student.values[WHOLE_LOGITS], teacher.values[WHOLE_LOGITS]
        vocab = min(ours.shape[-1], theirs.shape[-1])
        labels = packed.labels.new_full(ours.shape[:2], IGNORE)
        labels.view(-1)[packed.places["layers"].indices] = packed.labels
        loss = self.function(
            student_logits=ours[:, :-1, :vocab],
            teacher_logits=theirs[:, :-1, :vocab].to(ours.device),
            labels=labels[:, :-1].to(ours.device),
            beta=self.beta,
            num_items_in_batch=torch.full((), count, device=ours.device),
        )
        return self.weight * loss, {}
