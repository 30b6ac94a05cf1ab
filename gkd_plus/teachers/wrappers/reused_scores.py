"""A teacher that scores a rollout once, however many updates it is used for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ...types import Row, Scores, Teacher
from ..cache.format import row_key


class ScoreReusingTeacher(Teacher):
    """The inner teacher hears only of a rollout's last update, so it is the same throughout, also after a resume.

    `copies_heads` is for a teacher whose head is gathered only while it scores.
    """

    def __init__(self, inner: Teacher, ends_rollout: Callable[[], bool], copies_heads: bool) -> None:
        self.inner, self.ends_rollout, self.copies_heads = inner, ends_rollout, copies_heads
        self._forget()

    def _forget(self) -> None:
        self._scores: dict[str, Scores] = {}
        self._heads: dict[str, Any] = {}
        self._repeats = False  # The same on all ranks, so that a sharded teacher runs on all of them or on none.

    def expect(self, rows: Sequence[Row]) -> None:
        if not (self._repeats and self.training):
            self.inner.expect(rows)

    def score_ahead(self, needs: frozenset[str], batches: int) -> None:
        if not self._repeats:
            self.inner.score_ahead(needs, batches)

    @contextmanager
    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> Iterator[Scores]:
        key = repr([sorted(needs), *((row_key(row), row.columns) for row in rows)])
        if self._repeats and self.training and key in self._scores:
            yield self._scores[key]
            return
        with self.inner.score(rows, needs) as scores:
            if self.training:
                logits = scores.logits.kept(self._heads) if self.copies_heads and scores.logits else scores.logits
                self._scores[key] = replace(scores, logits=logits)
            yield scores

    def after_update(self, student: nn.Module) -> None:
        self._repeats = True
        if self.ends_rollout():
            self._forget()
            self.inner.after_update(student)

    def load(self, checkpoint: Path) -> None:
        self._forget()
        self.inner.load(checkpoint)
