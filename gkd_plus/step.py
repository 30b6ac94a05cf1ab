"""One optimizer step, from any rollout, layout, teacher and terms. It knows nothing of `Trainer`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor, nn

from .core.distributed import summed, together, world_size
from .core.stopwatch import Stopwatch
from .core.tally import Tally
from .data.batching.grouping import regrouped
from .models.scoring import Scorer
from .rollouts.order import real_rows
from .types import LOGITS, Grouping, Layout, Rollout, Row, Scores, Teacher, Term, count_targets


@dataclass(frozen=True)
class Window:
    """A step's micro-batches on this rank."""

    batches: list[list[Row]]
    counts: list[float]  # What each term divides by: its count on all ranks, over the number of ranks.
    targets: int  # On all ranks.
    tokens: int  # On all ranks, with the prompts.


@dataclass
class Step:
    """All ranks must make the same calls. `model` is always the student inside any wrapper, such as DDP."""

    student: Scorer
    rollout: Rollout
    layout: Layout
    teacher: Teacher
    terms: list[Term]
    tally: Tally = field(default_factory=Tally)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    grouping: Grouping = regrouped
    training: bool = True  # False in an evaluation.
    rows_are_final: bool = True  # False if `loss` may be given other rows than those that `prepare` returned.

    def train(self, model: nn.Module, optimizer: torch.optim.Optimizer, batches: list[list[Row]], step: int) -> None:
        """A whole step, counted from 0. `Trainer` makes the same calls, through the bridge."""
        window = self.prepare(batches, step)
        for rows in window.batches:
            with self.stopwatch.timing("student"):
                loss = self.loss(model, rows, window.counts)
                loss.backward()
            self.tally.watch(loss)
        self.tally.close_step(step)
        optimizer.step()
        optimizer.zero_grad()
        self.after_update()

    def prepare(self, batches: Sequence[list[Row]], step: int) -> Window:
        """Everything that needs the other ranks happens here, before the first micro-batch."""
        with self.stopwatch.timing("generate"):
            batches = self.rollout.rows(batches, step)
        batches = self.grouping(batches, self.layout)
        rows = real_rows(batches)
        self.expect(rows)
        if self.rows_are_final and len(batches) > 1:
            with self.stopwatch.timing("teacher"):
                self.teacher.score_ahead(self._needs(), len(batches))
        for source in ("student", "teacher", "dataset"):
            self.tally.add(f"share/{source}", sum(row.source == source for row in rows), len(rows))
        self.tally.add("completion_length", count_targets(rows), len(rows))
        counts = [sum(map(term.count, batches)) for term in self.terms]
        targets, tokens, *counts = summed([count_targets(rows), sum(len(row.input_ids) for row in rows), *counts])
        copies = batches[0][0].shared_by if batches and batches[0] else 1  # So many ranks have counted each row.
        return Window(batches, [count / copies / world_size() for count in counts], targets // copies, tokens // copies)

    def expect(self, rows: Sequence[Row]) -> None:
        """Tells the teacher which rows are to come. All ranks must call this."""
        self.teacher.train(self.training)
        with together():
            self.teacher.expect(rows if self._needs() else [])

    def loss(self, model: nn.Module, rows: Sequence[Row], counts: Sequence[float] | None = None) -> Tensor:
        """A micro-batch's share of the step's loss, or with no `counts` its own mean. It never waits for the device."""
        counts = [term.count(rows) for term in self.terms] if counts is None else counts
        packed, needs = self.layout.pack(rows), self._needs()
        shares: list[Tensor] = []
        stack = ExitStack()
        self.teacher.train(self.training)

        @cache
        def teachers_scores() -> Scores:
            with self.stopwatch.timing("teacher"):
                scores = stack.enter_context(self.teacher.score(rows, needs)) if needs else Scores()
            self.tally.watch_teacher(scores)
            return scores if packed.share is None else scores.part(packed.share)

        def apply_terms(student: Scores) -> list[Tensor]:
            """Runs twice inside the student's call: at its head with the logits, and at its end with the rest."""
            losses = []
            for term, count in zip(self.terms, counts, strict=True):
                if (LOGITS in term.reads) == (student.logits is not None):
                    loss, stats = term(student, teachers_scores(), packed, count or 1)
                    self.tally.update(stats)
                    losses.append(loss)
            shares.extend(loss.detach() for loss in losses)
            return losses

        with stack:
            if not self.teacher.is_remote:
                teachers_scores()
            loss = self.student(model, packed, self._reads(), apply_terms).float()
        # FSDP's mixed precision rounds what a model returns, so the value is taken from before that.
        return sum((share.to(loss) for share in shares), loss - loss.detach())

    def after_update(self) -> None:
        self.teacher.after_update(self.student.model)
        self.stopwatch.close_step()

    def for_evaluation(self, terms: list[Term]) -> "Step":
        """The same parts with other terms, and with logs of their own."""
        return replace(self, terms=terms, training=False, tally=Tally(self.tally.device), stopwatch=Stopwatch())

    def _reads(self) -> frozenset[str]:
        if any(LOGITS in term.reads and len(term.reads) > 1 for term in self.terms):
            raise ValueError("A term that reads the student's logits can read nothing else. Split it into two terms.")
        return frozenset(name for term in self.terms for name in term.reads)

    def _needs(self) -> frozenset[str]:
        needs = frozenset(name for term in self.terms for name in term.needs)
        if missing := sorted({name.partition("/")[0] for name in needs} - self.teacher.provides):
            raise ValueError(f"The loss needs {missing} from a teacher that provides {sorted(self.teacher.provides)}.")
        # Sequence KD trains without the teacher's scores, but evaluation still reports the divergence.
        return needs if self.training else needs | ({LOGITS} & self.teacher.provides)
