"""The loss terms that two adaptors' results give."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from ..losses.features import attention_distance, hidden_distance, layer_pairs, masked_mean
from ..losses.functional import divergence_loss
from ..models.projections import project

Found = dict[str, list[Tensor]]
KEYS = ("losses", "logits", "logits_mask", "hidden", "attention", "inputs_mask", "labels")


def read_adaptor(result: object) -> Found:
    """Every entry as a list, since an adaptor may give one tensor or several."""
    if not isinstance(result, Mapping) or set(result) - set(KEYS):
        shown = list(result) if isinstance(result, Mapping) else type(result).__name__
        raise ValueError(f"An adaptor must return a dict with keys out of {KEYS}, but it returned {shown}.")
    lists = {key: list(value) if isinstance(value, list | tuple) else [value] for key, value in result.items()}
    return {key: values for key, values in lists.items() if values and all(value is not None for value in values)}


def _both(student: Found, teacher: Found, key: str, weight: str) -> tuple[list[Tensor], list[Tensor]]:
    if key not in student or key not in teacher:
        raise ValueError(f"`{weight}` needs `{key}` from both adaptors. Return it, or set `{weight}=0`.")
    return student[key], teacher[key]


def paired(student: Found, teacher: Found, key: str, args: TrainingArguments) -> list[tuple[Tensor, Tensor]]:
    """The `hidden` or `attention` entries that the layer map pairs."""
    ours, theirs = _both(student, teacher, key, f"{key}_weight")
    return [(ours[i], theirs[j]) for i, j in layer_pairs(len(ours), len(theirs), getattr(args, f"{key}_layer_map"))]


def weighted_terms(
    model: nn.Module, student: Found, teacher: Found | None, args: TrainingArguments
) -> dict[str, Tensor]:
    terms = {}
    if "losses" in student and args.task_weight:
        terms["task_loss"] = args.task_weight * torch.stack([loss.float().mean() for loss in student["losses"]]).sum()
    if teacher is not None and args.distill_weight:
        ours, theirs = _both(student, teacher, "logits", "distill_weight")
        masks, teacher_masks = (side.get("logits_mask", [None] * len(ours)) for side in (student, teacher))
        if not len(ours) == len(theirs) == len(masks) == len(teacher_masks) or any(
            a.shape[-1] != b.shape[-1] for a, b in zip(ours, theirs, strict=True)
        ):
            raise ValueError(
                "Both adaptors must return as many `logits`, over the same classes, with one mask for each."
            )
        each = [
            divergence_loss(a, b, mask=mask, teacher_mask=other, **args.divergence_kwargs())
            for a, b, mask, other in zip(ours, theirs, masks, teacher_masks, strict=True)
        ]
        terms["divergence"] = torch.stack(each).sum()
    mask = student["inputs_mask"][0] if "inputs_mask" in student else None
    if teacher is not None and args.hidden_weight:
        each = [
            masked_mean(hidden_distance(project(model, str(i), a), b, args.hidden_loss, args.hidden_normalize), mask)
            for i, (a, b) in enumerate(paired(student, teacher, "hidden", args))
        ]
        terms["hidden_loss"] = args.hidden_weight * torch.stack(each).mean()
    if teacher is not None and args.attention_weight:
        each = [attention_distance(a, b, mask) for a, b in paired(student, teacher, "attention", args)]
        terms["attention_loss"] = args.attention_weight * torch.stack(each).mean()
    if not terms:
        raise ValueError(
            f"There is nothing to optimise: the adaptor returned {list(student)}. Return `losses`, or give a teacher "
            "and return `logits`, `hidden` or `attention`, with a weight above 0."
        )
    return terms
