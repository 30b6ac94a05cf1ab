"""Losses between intermediate features of two models."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

HIDDEN_LOSSES = ("mse", "cosine")
LayerMap = Mapping[int, int] | Mapping[str, int] | Sequence[int] | None  # From student layers to teacher layers.


def hidden_distance(student: Tensor, teacher: Tensor, kind: str = "mse", normalize: bool = False) -> Tensor:
    """One distance a token, in fp32: `[..., width]` twice gives `[...]`."""
    student, teacher = student.float(), teacher.detach().to(student.device, torch.float32)
    if normalize:
        student, teacher = F.layer_norm(student, student.shape[-1:]), F.layer_norm(teacher, teacher.shape[-1:])
    if kind == "cosine":
        return 1 - F.cosine_similarity(student, teacher, dim=-1)
    return (student - teacher).square().mean(-1)


def attention_distance(student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
    """Mean squared error between attention maps `[batch, heads, length, length]`, over the pairs inside `mask`.

    Maps with different numbers of heads are averaged over their heads first.
    """
    student, teacher = student.float(), teacher.detach().float()
    if student.shape[1] != teacher.shape[1]:
        student, teacher = student.mean(1, keepdim=True), teacher.mean(1, keepdim=True)
    error = (student - teacher).square().mean(1)
    return masked_mean(error, None if mask is None else mask.bool()[:, :, None] & mask.bool()[:, None, :])


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    return values.mean() if mask is None else values[mask.bool()].sum() / mask.bool().sum().clamp(min=1)


def layer_pairs(student_layers: int, teacher_layers: int, layer_map: LayerMap = None) -> list[tuple[int, int]]:
    """(student layer, teacher layer) pairs, counted from 0. The default spaces them evenly and pairs the last two."""
    if layer_map is None:
        return [(i, max(0, (i + 1) * teacher_layers // student_layers - 1)) for i in range(student_layers)]
    items = layer_map.items() if isinstance(layer_map, Mapping) else enumerate(layer_map)
    pairs = [(int(student), int(teacher)) for student, teacher in items]
    if not pairs or not all(0 <= s < student_layers and 0 <= t < teacher_layers for s, t in pairs):
        raise ValueError(
            f"`hidden_layer_map` pairs the (student, teacher) layers {pairs}, but the student has layers 0 to "
            f"{student_layers - 1} and the teacher 0 to {teacher_layers - 1}. Correct it, or leave it out."
        )
    return pairs
