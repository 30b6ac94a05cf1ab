"""The loss over a whole evaluation set. It does not depend on the batch size or on the number of ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ..core.distributed import any_rank
from ..step import Step
from ..types import Packed, Row, Scores, Stats, Term, count_targets
from .samples import Sampler

_PART, _CHANGED, _RETURNED = "part of the loss/", "changed by a subclass", "returned by compute_loss"


@dataclass(frozen=True)
class _Summed:
    """A term that also reports its own sum and count, from which its mean over all batches follows."""

    term: Term
    name: str

    @property
    def needs(self) -> frozenset[str]:
        return self.term.needs

    @property
    def reads(self) -> frozenset[str]:
        return self.term.reads

    def count(self, rows: Sequence[Row]) -> int:
        return self.term.count(rows)

    def __call__(self, student: Scores, teacher: Scores, packed: Packed, count: float) -> tuple[Tensor, Stats]:
        loss, stats = self.term(student, teacher, packed, count)
        own = self.count(packed.rows)
        return loss, {**stats, self.name: (loss * own if own else 0.0, own)}


class LossEvaluation:
    """With a `sampler`, a row that has no answer is scored on the student's own. All ranks must make the same calls."""

    def __init__(self, step: Step, terms: list[Term], sampler: Sampler | None) -> None:
        self.step = step.for_evaluation([_Summed(term, f"{_PART}{index}") for index, term in enumerate(terms)])
        self.sampler = sampler
        self.has_run = False
        self._own: list[Tensor] = []  # What `loss` has returned for the current batch.

    def prepare(self, rows: list[Row]) -> list[Row]:
        self.has_run, rows = True, list(rows)
        unanswered = [i for i, row in enumerate(rows) if row.source != "filler" and not row.supervised]
        if self.sampler is not None and any_rank(bool(unanswered)):
            for i, row in zip(unanswered, self.sampler([rows[i] for i in unanswered]), strict=True):
                rows[i] = row
        self.step.expect([row for row in rows if row.source != "filler"])
        return rows

    def loss(self, model: nn.Module, rows: Sequence[Row]) -> Tensor:
        loss = self.step.loss(model, rows)
        self._own.append(loss.clone())
        return loss

    def record(self, loss: Tensor, rows: Sequence[Row]) -> None:
        """`loss` is what the trainer's `compute_loss` returned. A subclass may have changed or replaced ours."""
        self.step.tally.raise_any_failure()
        own, self._own, targets = self._own, [], count_targets(rows)
        self.step.tally.add(_CHANGED, (loss != own[0]).any() if len(own) == 1 else 1.0)
        self.step.tally.add(_RETURNED, loss.mean() * targets if targets else 0.0, targets)

    def finish(self) -> dict[str, float]:
        """The terms' logs, and `loss` if any row had a target."""
        means = self.step.tally.flush()
        parts = [means.pop(name) for name in list(means) if name.startswith(_PART)]
        changed, returned = means.pop(_CHANGED, 0), means.pop(_RETURNED, None)
        # A subclass's loss cannot be taken apart, so each batch's counts as much as the batch has targets.
        return means if returned is None else means | {"loss": returned if changed else sum(parts)}
