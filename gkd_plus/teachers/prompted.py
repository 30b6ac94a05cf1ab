"""A teacher that sees more than the student does."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from torch import nn

from ..data.teacher_prompt import TeacherPrompt
from ..distributed import together
from ..generation.sampling import Ids, Sampling, Writer
from ..types import WHOLE_LOGITS, Row, Scores, Teacher


class PromptedTeacher(Teacher):
    """Hands any other teacher the rows with its own prompt. The targets are the same, and in the same order."""

    def __init__(self, inner: Teacher, prompt: TeacherPrompt) -> None:
        self.inner, self.prompt = inner, prompt
        self.provides, self.is_remote = inner.provides - {WHOLE_LOGITS}, inner.is_remote

    def expect(self, rows: Sequence[Row]) -> None:
        self.inner.expect([self.prompt.seen(row) for row in rows])

    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> AbstractContextManager[Scores]:
        return self.inner.score([self.prompt.seen(row) for row in rows] if needs else rows, needs)

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        assert isinstance(self.inner, Writer)
        with together():
            seen = [self.prompt.seen(row) for row in rows]
        written = self.inner.completions(seen, replace(sampling, max_length=self.prompt.encoder.budget.total), seed)
        return [ids[: sampling.room(row.prompt)] for row, ids in zip(rows, written, strict=True)]

    def after_update(self, student: nn.Module) -> None:
        self.inner.after_update(student)

    def save(self, checkpoint: Path, write: bool) -> None:
        self.inner.save(checkpoint, write)

    def load(self, checkpoint: Path) -> None:
        self.inner.load(checkpoint)
