"""The divergence from the teacher and cross-entropy, which share one pass over the logits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from ..config.plan import Plan
from ..config.specs import Loaded, TermSpec
from ..losses.divergences import Divergence
from ..losses.single_pass import single_pass_loss
from ..losses.targets import Projection
from ..types import LOGITS, OverTargets, Packed, Scores, Stats, count_targets


@dataclass
class DivergenceTerm(OverTargets):
    """The mean over the targets of `distill_weight * divergence + ce_weight * cross-entropy`."""

    divergence: Divergence = field(default_factory=Divergence)
    distill_weight: float = 1.0
    ce_weight: float = 0.0  # It never applies to the student's own samples.
    logs_accuracy: bool = False
    scale: float = 1.0  # Of the divergence, in the loss and in the logs.
    may_rest: bool = False  # Without a weight it then makes no pass, and logs nothing.

    reads = frozenset({LOGITS})

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({LOGITS} if self.distill_weight else ())

    def __call__(self, student: Scores, teacher: Scores, packed: Packed, count: float) -> tuple[Tensor, Stats]:
        device, labels, ce_weights = student.projection.hidden.device, None, None
        if self.may_rest and not (self.distill_weight or self.ce_weight):
            return torch.zeros((), device=device), {}
        if self.ce_weight or self.logs_accuracy:
            labels = packed.labels.to(device)
            ce_weights = packed.per_row([self.ce_weight * (row.source != "student") for row in packed.rows]).to(device)
        total, each = single_pass_loss(
            student.projection, teacher.logits, self.divergence, self.distill_weight * self.scale, labels, ce_weights
        )
        each[:, 0] *= self.scale
        divergence, _, entropy, agreement, accuracy = each.sum(0)
        stats = {"entropy": (entropy, len(each))}
        if teacher.logits is not None:
            stats["divergence"] = divergence, len(each)
        if teacher.logits is not None and teacher.logits.is_ranked:
            stats["top1_agreement"] = agreement, len(each)
        for name, (own, part) in teacher.logits.shares().items() if teacher.logits else ():
            sums = each[own.to(device)].sum(0)
            stats[f"teachers/{name}/divergence"] = sums[0], len(own)
            if part.is_ranked:
                stats[f"teachers/{name}/top1_agreement"] = sums[3], len(own)
        if self.ce_weight and ce_weights is not None:
            given = count_targets([row for row in packed.rows if row.source != "student"])
            stats["cross_entropy"] = each[:, 1].masked_fill(ce_weights == 0, 0).sum(), given
        if self.logs_accuracy:
            stats["mean_token_accuracy"] = accuracy, len(each)
        return total / count, stats


@dataclass(frozen=True, eq=False)
class DivergenceSpec(TermSpec):
    divergence: Divergence
    is_used: bool

    TITLE = "Cross-entropy"
    REFUSALS = {
        "With only `ce_weight`, the student's samples have no loss. Set `lmbda=0` or a `distill_weight`.": (
            lambda spec, plan: (
                plan.has_teacher
                and plan.options.lmbda > 0
                and not (spec.is_used or plan.args.hidden_weight or plan.rewards or plan.args.terms)
            )
        )
    }

    @classmethod
    def read(cls, plan: Plan) -> Iterator[Self]:
        divergence = plan.args.divergence_spec()
        if not divergence.formula.in_kernel:  # A user's own is tried now, and not at the first step.
            uniform = Projection(torch.zeros(2, 4))
            single_pass_loss(uniform, uniform, divergence)
        yield cls(divergence, bool(plan.args.distill_weight))

    @property
    def needs(self) -> Mapping[str, str]:
        return {LOGITS: "`distill_weight`"} if self.is_used else {}

    def build(self, plan: Plan, loaded: Loaded) -> DivergenceTerm:
        return DivergenceTerm(self.divergence, logs_accuracy=plan.generation is None)  # As TRL's SFTTrainer does.
