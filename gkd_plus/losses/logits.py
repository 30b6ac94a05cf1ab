"""Losses between the logits of classifiers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .functional import divergence_loss

LOGITS_LOSSES = ("softmax", "sigmoid", "mse")


def logits_loss(student: Tensor, teachers: Tensor, shares: list[float], kind: str, **divergence: Any) -> Tensor:
    """The mean over positions. `student` is `[positions, classes]`, and `teachers` has that for each teacher.

    The target is the teachers' mean, by their `shares`: of probabilities, or for `mse` of logits.
    """
    teachers = teachers.to(torch.promote_types(teachers.dtype, torch.float32))
    weights = teachers.new_tensor(shares)[:, None, None]
    if kind == "mse":
        return (student - (weights * teachers).sum(0)).square().sum() / max(1, student.numel())
    if kind == "sigmoid":  # Each label is a choice between its logit and 0.
        student, teachers = F.pad(student.reshape(-1, 1), (0, 1)), F.pad(teachers.flatten(1)[..., None], (0, 1))
    temperature, target = divergence["distill_temperature"], teachers[0]
    if len(teachers) > 1:
        target = temperature * ((teachers / temperature).log_softmax(-1) + weights.log()).logsumexp(0)
    divergence["distill_weight"] = 1.0
    return divergence_loss(student, target, **divergence)
