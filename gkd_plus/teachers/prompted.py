"""A teacher that sees more than the student does."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from ..data.teacher_prompt import TeacherPrompt
from ..distributed import together
from ..generation.settings import Ids, Sampling
from ..types import WHOLE_LOGITS, Row, Scores, Teacher
from .wrapper import WrappingTeacher


class PromptedTeacher(WrappingTeacher):
    """Hands any other teacher the rows with its own prompt. The targets are the same, and in the same order."""

    def __init__(self, inner: Teacher, prompt: TeacherPrompt) -> None:
        super().__init__(inner, inner.provides - {WHOLE_LOGITS})
        self.prompt = prompt

    def expect(self, rows: Sequence[Row]) -> None:
        self.inner.expect([self.prompt.seen(row) for row in rows])

    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> AbstractContextManager[Scores]:
        return self.inner.score([self.prompt.seen(row) for row in rows] if needs else rows, needs)

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        with together():
            seen = [self.prompt.seen(row) for row in rows]
        written = super().completions(seen, replace(sampling, max_length=self.prompt.encoder.budget.total), seed)
        return [ids[: sampling.room(row.prompt)] for row, ids in zip(rows, written, strict=True)]
