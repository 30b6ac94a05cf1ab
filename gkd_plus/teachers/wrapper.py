"""What the teachers that wrap one other teacher share."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from ..generation.sampling import Writer
from ..generation.settings import Ids, Sampling
from ..types import Row, Teacher


class WrappingTeacher(Teacher):
    def __init__(self, inner: Teacher, passes_on: frozenset[str]) -> None:
        self.inner, self.provides, self.is_remote = inner, inner.provides & passes_on, inner.is_remote

    def expect(self, rows: Sequence[Row]) -> None:
        self.inner.expect(rows)

    def score_ahead(self, needs: frozenset[str], batches: int) -> None:
        self.inner.score_ahead(needs, batches)

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        assert isinstance(self.inner, Writer)
        return self.inner.completions(rows, sampling, seed)

    def after_update(self, student: nn.Module) -> None:
        self.inner.after_update(student)

    def save(self, checkpoint: Path, write: bool) -> None:
        self.inner.save(checkpoint, write)

    def load(self, checkpoint: Path) -> None:
        self.inner.load(checkpoint)
