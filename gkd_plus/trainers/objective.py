"""The loss of one micro-batch: divergence, cross-entropy and hidden states."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..data.layouts import Batch, CausalLayout
from ..losses.divergences import Divergence
from ..losses.functional import IGNORE
from ..losses.single_pass import Projection, single_pass_loss
from ..models.head import HeadReader, check_head
from ..models.hidden import HiddenMatch, States
from ..tally import Tally


@dataclass(frozen=True)
class Weights:
    divergence: Divergence
    distill: float
    ce: float
    hidden: float
    router: float = 0.0  # A mixture of experts' balancing loss, already divided by the number of micro-batches.


@dataclass
class Objective:
    student: Any
    teacher: Any
    layout: CausalLayout
    hidden: HiddenMatch | None = None
    reader: HeadReader | None = field(default=None, init=False)

    def token_counts(self, batch: Batch) -> dict[str, float]:
        """What each stack's terms are divided by: supervised tokens, and the source tokens of rows that have any."""
        supervised = self.layout.targets(batch) != IGNORE
        counts = {"layers": float(supervised.sum())}
        if self.student.config.is_encoder_decoder:
            counts["encoder_layers"] = float(self._masks(batch, supervised)["encoder_layers"].sum())
        return counts

    def _masks(self, batch: Batch, supervised: Tensor) -> dict[str, Tensor]:
        if not self.student.config.is_encoder_decoder:
            return {"layers": supervised}
        return {
            "layers": supervised,
            "encoder_layers": batch["attention_mask"].bool() & supervised.any(1, keepdim=True),
        }

    def __call__(
        self, wrapped: Any, batch: Batch, weights: Weights, counts: dict[str, float], tally: Tally
    ) -> tuple[Tensor, Tensor]:
        """The loss, with each sum over tokens divided by `counts`, and the supervised tokens' statistics."""
        inputs, targets = self.layout.model_inputs(batch)
        masks = self._masks(batch, targets != IGNORE)
        labels = targets[masks["layers"]]
        fixed = torch.ones_like(labels, dtype=torch.bool)
        if "own_sample" in batch:
            fixed = ~batch["own_sample"].repeat_interleave((self.layout.targets(batch) != IGNORE).sum(1))
        match = self.hidden if weights.hidden else None
        if self.reader is None:  # Not before now: a ZeRO-3 model cannot run until the engine has wrapped it.
            self.reader = check_head(self.student, targets.device, "student")
        teacher: Projection | None = None
        teacher_states: States = {}
        results: dict[str, Tensor] = {}

        def head_terms(student: Projection) -> Tensor:
            ce = [x.to(student.hidden.device) for x in (labels, fixed.float() * weights.ce)] if weights.ce else []
            total, results["stats"] = single_pass_loss(student, teacher, weights.divergence, weights.distill, *ce)
            loss = total / max(counts["layers"], 1e-9)
            results["exact"] = loss.detach()
            return loss

        def other_terms(loss: Tensor, outputs: Any) -> Tensor:
            terms = [weights.router * outputs["aux_loss"]] if weights.router else []
            for stack, total in match.sums(match.select(outputs, masks, 0), teacher_states).items() if match else ():
                tally.add(_HIDDEN_NAMES[stack], total.item(), float(masks[stack].sum()))
                terms.append(weights.hidden * total / max(counts[stack], 1e-9))
            results["exact"] = sum((term.detach() for term in terms), results["exact"])
            return sum(terms, loss.float())

        inputs |= {"output_hidden_states": True} if match else {}
        inputs |= {"output_router_logits": True} if weights.router else {}
        with ExitStack() as stack:
            # Sequence KD trains without the teacher's scores, but evaluation still reports the divergence.
            if self.teacher is not None and (weights.distill or match or not torch.is_grad_enabled()):
                with tally.timing("time/teacher", targets.device):
                    select = (lambda outputs: match.select(outputs, masks, 1)) if match else None
                    teacher, teacher_states = stack.enter_context(self.teacher.scores(batch, select))
            loss = self.reader(wrapped, inputs, masks["layers"], head_terms, other_terms).float()

        stats = results["stats"]
        divergence, _, entropy, agreement = stats.sum(0).tolist()
        tally.add("entropy", entropy, len(stats))
        if teacher is not None:
            tally.add("divergence", divergence, len(stats))
            tally.add("top1_agreement", agreement, len(stats))
        if weights.ce:
            tally.add("cross_entropy", stats[fixed.to(stats.device), 1].sum().item(), float(fixed.sum()))
        # FSDP's mixed precision rounds what a model returns, so the value is taken from before that.
        return results["exact"].to(loss) + (loss - loss.detach()), stats


_HIDDEN_NAMES = {"layers": "hidden_loss", "encoder_layers": "encoder_hidden_loss"}
