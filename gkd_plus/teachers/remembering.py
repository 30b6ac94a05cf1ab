"""A teacher that scores a rollout once, however many updates it is used for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ..losses.targets import ByTeacher, Pooled, Projection, Targets
from ..types import Row, Scores, Teacher
from .cache_format import row_key
from .wrapper import WrappingTeacher


class RememberingTeacher(WrappingTeacher):
    """The inner teacher hears only of a rollout's last update, so it is the same throughout, also after a resume.

    `copies_heads` is for a teacher whose head is gathered only while it scores.
    """

    def __init__(self, inner: Teacher, ends_rollout: Callable[[], bool], copies_heads: bool) -> None:
        super().__init__(inner, inner.provides)
        self.ends_rollout, self.copies_heads = ends_rollout, copies_heads
        self._forget()

    def _forget(self) -> None:
        self._scores: dict[str, Scores] = {}
        self._heads: dict[str, tuple[Tensor | None, Tensor | None]] = {}  # By teacher id.
        self._repeats = False  # The same on all ranks, so that a sharded teacher runs on all of them or on none.

    def expect(self, rows: Sequence[Row]) -> None:
        if not (self._repeats and torch.is_grad_enabled()):
            self.inner.expect(rows)

    def score_ahead(self, needs: frozenset[str], batches: int) -> None:
        if not self._repeats:
            self.inner.score_ahead(needs, batches)

    @contextmanager
    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> Iterator[Scores]:
        key = repr([sorted(needs), *((row_key(row), row.columns) for row in rows)])
        if self._repeats and torch.is_grad_enabled() and key in self._scores:
            yield self._scores[key]
            return
        with self.inner.score(rows, needs) as scores:
            if torch.is_grad_enabled():  # Otherwise this is an evaluation.
                self._scores[key] = replace(scores, logits=scores.logits and self._lasting(scores.logits, ""))
            yield scores

    def _lasting(self, targets: Targets, name: str) -> Targets:
        if isinstance(targets, ByTeacher):
            return ByTeacher({each: (own, self._lasting(part, each)) for each, (own, part) in targets.parts.items()})
        if isinstance(targets, Pooled):
            return replace(targets, logits=self._with_lasting_head(targets.logits, name))
        return self._with_lasting_head(targets, name) if isinstance(targets, Projection) else targets

    def _with_lasting_head(self, logits: Projection, name: str) -> Projection:
        if not self.copies_heads:
            return logits
        if name not in self._heads:
            weight, bias = (None if x is None else x.clone() for x in (logits.weight, logits.bias))
            self._heads[name] = weight, bias
        return replace(logits, weight=self._heads[name][0], bias=self._heads[name][1])

    def after_update(self, student: nn.Module) -> None:
        self._repeats = True
        if self.ends_rollout():
            self._forget()
            self.inner.after_update(student)

    def load(self, checkpoint: Path) -> None:
        self._forget()
        self.inner.load(checkpoint)
