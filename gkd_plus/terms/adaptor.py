"""The loss terms that the adaptors' results give."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, TrainingArguments

from ..losses.features import attention_distance, hidden_distance, layer_pairs, masked_mean
from ..losses.functional import supervised
from ..losses.logits import logits_loss
from ..models.loading.kinds import label_order
from ..models.projections import project
from ..models.shrink import depths, recorded_layers

Found = dict[str, list[Tensor]]
KEYS = ("losses", "logits", "logits_mask", "hidden", "attention", "inputs_mask", "labels")
WEIGHTS = {"task_loss": "task", "divergence": "distill", "hidden_loss": "hidden", "attention_loss": "attention"}
_BY_PROBLEM = {"regression": "mse", "multi_label_classification": "sigmoid", "single_label_classification": "softmax"}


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


@dataclass(frozen=True)
class AdaptorTerms:
    """A model that has no config of transformers' has None."""

    args: TrainingArguments
    student: PreTrainedConfig | None
    teachers: list[PreTrainedConfig | None]
    shares: list[float]  # The teachers'. They add up to 1.

    def __call__(self, model: nn.Module, student: Found, teachers: list[Found]) -> dict[str, Tensor]:
        """Each term before its weight."""
        args, terms = self.args, {}
        if "losses" in student and args.task_weight:
            terms["task_loss"] = torch.stack([loss.float().mean() for loss in student["losses"]]).sum()
        if teachers and args.distill_weight:
            terms["divergence"] = self._of_logits(student, teachers)
        for key in ("hidden", "attention") if teachers else ():
            if getattr(args, f"{key}_weight"):
                each = [self._of_layers(model, key, student, *teacher) for teacher in enumerate(teachers)]
                terms[f"{key}_loss"] = torch.stack(each).sum()
        if not terms:
            raise ValueError(
                f"There is nothing to optimise: the adaptor returned {list(student)}. Return `losses`, or give a "
                "teacher and return `logits`, `hidden` or `attention`, with a weight above 0."
            )
        return terms

    def logits_loss_for(self, logits: Tensor) -> str:
        is_one_score = logits.dim() == 1 or logits.shape[-1] == 1
        problems = {getattr(config, "problem_type", None) or "" for config in (self.student, *self.teachers)} - {""}
        if len(problems) > 1 and not self.args.logits_loss:
            raise ValueError(f"The models differ in their `problem_type`: {sorted(problems)}. Give them the same.")
        kind = self.args.logits_loss or _BY_PROBLEM.get("".join(problems), "mse" if is_one_score else "softmax")
        if kind == "softmax" and is_one_score:
            raise ValueError("A softmax over one logit is always 1, so the loss would be 0. Set `logits_loss=mse`.")
        return str(kind)

    def _of_logits(self, student: Found, teachers: list[Found]) -> Tensor:
        paired = [self._paired_logits(student, *teacher) for teacher in enumerate(teachers)]
        losses, options = [], self.args.divergence_kwargs()
        for pairs in zip(*paired, strict=True):
            ours, theirs = pairs[0][0], torch.stack([logits for _, logits in pairs])
            losses.append(logits_loss(ours, theirs, self.shares, self.logits_loss_for(ours), **options))
        return torch.stack(losses).sum()

    def _paired_logits(self, student: Found, number: int, teacher: Found) -> list[tuple[Tensor, Tensor]]:
        """Both `[positions, classes]`, with the classes in the student's order."""
        sides = _both(student, teacher, "logits", "distill_weight")
        ours, theirs = ([each[:, None] if each.dim() == 1 else each for each in side] for side in sides)
        masks, teacher_masks = (side.get("logits_mask", [None] * len(ours)) for side in (student, teacher))
        if [a.shape[-1] for a in ours] != [b.shape[-1] for b in theirs] or {len(masks), len(teacher_masks)} != {
            len(ours)
        }:
            raise ValueError("Both adaptors must return as many `logits`, over the same classes, with a mask for each.")
        if order := label_order(self.student, self.teachers[number]):
            theirs = [each[..., order] if each.shape[-1] == len(order) else each for each in theirs]
        return [
            supervised(a, b, None, *both)[:2] for a, b, *both in zip(ours, theirs, masks, teacher_masks, strict=True)
        ]

    def paired_layers(self, key: str, student: Found, number: int, teacher: Found) -> dict[str, tuple[Tensor, Tensor]]:
        """The `hidden` or `attention` entries that the layer map pairs, by the name of their projection."""
        ours, theirs = _both(student, teacher, key, f"{key}_weight")
        layer_map = getattr(self.args, f"{key}_layer_map") or self._recorded_map(len(ours), number, len(theirs))
        pairs = enumerate(layer_pairs(len(ours), len(theirs), layer_map))
        return {f"{number}_{n}" if number else str(n): (ours[i], theirs[j]) for n, (i, j) in pairs}

    def _recorded_map(self, ours: int, number: int, theirs: int) -> list[int] | None:
        """What `shrink_model` recorded, if the adaptors give all layers, with or without the embeddings' state."""
        kept, teacher = self.student and recorded_layers(self.student, "layers"), self.teachers[number]
        if not kept or teacher is None or max(kept) >= (depth := depths(teacher)["layers"]):
            return None
        maps = {(len(kept), depth): kept, (len(kept) + 1, depth + 1): [0, *(layer + 1 for layer in kept)]}
        return maps.get((ours, theirs))

    def _of_layers(self, model: nn.Module, key: str, student: Found, number: int, teacher: Found) -> Tensor:
        args, pairs = self.args, self.paired_layers(key, student, number, teacher)
        weights, mask = (
            getattr(args, f"{key}_layer_weights") or [1.0] * len(pairs),
            student.get("inputs_mask", [None])[0],
        )
        if len(weights) != len(pairs) or min(weights) < 0 or not any(weights):
            raise ValueError(f"`{key}_layer_weights` needs a weight for each of {len(pairs)} pairs, and one above 0.")
        losses = []
        for weight, (name, (ours, theirs)) in zip(weights, pairs.items(), strict=True):
            if ours.dim() > 2 and ours.shape[-2] != theirs.shape[-2]:
                raise ValueError(f"`{key}_weight` needs both models to read the same tokens. Set it to 0.")
            if key == "attention":
                losses.append(weight * attention_distance(ours, theirs, mask))
                continue
            each = hidden_distance(project(model, name, ours), theirs, args.hidden_loss, args.hidden_normalize)
            is_pooled = mask is not None and each.dim() < mask.dim()
            losses.append(weight * masked_mean(each, None if is_pooled else mask))
        return self.shares[number] * torch.stack(losses).mean()
