"""The public losses, on logits and on hidden states."""

import torch
from torch import Tensor

from .divergences import Divergence
from .rows import Squash
from .single_pass import single_pass_loss
from .targets import Projection

IGNORE = -100


def divergence_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    teacher_mask: Tensor | None = None,
    divergence: str = "jsd",
    beta: float = 0.5,
    skew_alpha: float = 0.1,
    distill_temperature: float = 1.0,
    distill_weight: float = 1.0,
    ce_weight: float = 0.0,
    num_items_in_batch: int | Tensor | None = None,
) -> Tensor:
    """The mean over supervised tokens of `distill_weight * divergence + ce_weight * cross-entropy`.

    Args:
        student_logits: `[..., student_vocab]`.
        teacher_logits: `[..., teacher_vocab]`. Both softmaxes run over the leading columns that the two share.
        labels: `[...]`, the token that each position predicts (already shifted), or -100 to leave it out.
        mask: `[...]`, true at the positions to use. It combines with `labels`.
        teacher_mask: the teacher's corresponding positions, in order, when its sequences are laid out differently.
        num_items_in_batch: divide the sum by this instead of by the number of supervised tokens.

    Returns:
        A scalar in fp32 (fp64 for fp64 inputs), which is 0 when no token is supervised. The teacher gets no gradient.
    """
    student, teacher, labels = supervised(student_logits, teacher_logits, labels, mask, teacher_mask)
    spec = Divergence(divergence, beta, skew_alpha, distill_temperature)
    return _mean(Projection(student), Projection(teacher), spec, distill_weight, labels, ce_weight, num_items_in_batch)


def fused_divergence_loss(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    labels: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    teacher_mask: Tensor | None = None,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    student_scale: float = 1.0,
    teacher_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_softcap: float | None = None,
    divergence: str = "jsd",
    beta: float = 0.5,
    skew_alpha: float = 0.1,
    distill_temperature: float = 1.0,
    distill_weight: float = 1.0,
    ce_weight: float = 0.0,
    num_items_in_batch: int | Tensor | None = None,
) -> Tensor:
    """`divergence_loss` of `softcap(scale * (hidden @ weight.T + bias))`, holding one block of logits at a time.

    Hidden states are `[..., width]` and weights `[vocab, width]`. Both sizes may differ between the two models.
    """
    student, teacher, labels = supervised(student_hidden, teacher_hidden, labels, mask, teacher_mask)
    sides = (
        Projection(student, student_weight, student_bias, Squash(student_scale, student_softcap)),
        Projection(teacher, teacher_weight, teacher_bias, Squash(teacher_scale, teacher_softcap)),
    )
    spec = Divergence(divergence, beta, skew_alpha, distill_temperature)
    return _mean(*sides, spec, distill_weight, labels, ce_weight, num_items_in_batch)


def supervised(
    student: Tensor, teacher: Tensor, labels: Tensor | None, mask: Tensor | None, teacher_mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Both sides and the labels, flattened to the supervised tokens."""
    shape, teacher_shape = tuple(student.shape[:-1]), tuple(teacher.shape[:-1])
    for name, value, expected in (
        ("labels", labels, shape),
        ("mask", mask, shape),
        ("teacher_mask", teacher_mask, teacher_shape),
    ):
        if value is not None and tuple(value.shape) != expected:
            raise ValueError(
                f"`{name}` has shape {tuple(value.shape)}, but must have one entry a position: {expected}."
            )
    if teacher_mask is None and shape != teacher_shape:
        raise ValueError(
            f"The student has positions {shape} and the teacher {teacher_shape}. Cropping would pair the wrong tokens: "
            "run both on one batch, or pass `mask` and `teacher_mask` to say which positions correspond."
        )
    if labels is None and mask is None and teacher_mask is None:
        return student.reshape(-1, student.shape[-1]), teacher.detach().reshape(-1, teacher.shape[-1]), None

    labelled = student.new_ones(shape, dtype=torch.bool) if labels is None else labels != IGNORE
    mask = labelled if mask is None else mask.bool()
    teacher_mask = mask if teacher_mask is None else teacher_mask.bool()
    if teacher_mask is not mask and not torch.equal(mask.sum(-1), teacher_mask.sum(-1)):
        raise ValueError(
            f"The student's mask selects {mask.sum(-1).tolist()} positions a row and `teacher_mask` "
            f"{teacher_mask.sum(-1).tolist()}. They must select the same number in each row."
        )
    keep = mask & labelled
    teacher_keep = teacher_mask.masked_scatter(teacher_mask, labelled[mask])
    return student[keep], teacher.detach()[teacher_keep], None if labels is None else labels[keep]


def _mean(
    student: Projection,
    teacher: Projection,
    divergence: Divergence,
    distill_weight: float,
    labels: Tensor | None,
    ce_weight: float,
    count: int | Tensor | None,
) -> Tensor:
    ce: tuple[Tensor, ...] = ()
    if ce_weight:
        vocab = min(student.vocab, teacher.vocab)
        if labels is None or ((labels < 0) | (labels >= vocab)).any():
            raise ValueError(f"`ce_weight` needs `labels`, each -100 or one of the {vocab} ids that both heads have.")
        ce = (
            labels.long(),
            torch.full_like(labels, ce_weight, dtype=torch.promote_types(student.hidden.dtype, torch.float)),
        )
    total, stats = single_pass_loss(student, teacher, divergence, distill_weight, *ce)
    return total / torch.as_tensor(len(stats) if count is None else count, device=total.device).clamp(min=1)
