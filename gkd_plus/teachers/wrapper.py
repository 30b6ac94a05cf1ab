"""What the teachers that wrap one other teacher share."""

from pathlib import Path

from torch import nn

from ..types import Teacher


class WrappingTeacher(Teacher):
    def __init__(self, inner: Teacher, passes_on: frozenset[str]) -> None:
        self.inner, self.provides, self.is_remote = inner, inner.provides & passes_on, inner.is_remote

    def after_update(self, student: nn.Module) -> None:
        self.inner.after_update(student)

    def save(self, checkpoint: Path, write: bool) -> None:
        self.inner.save(checkpoint, write)

    def load(self, checkpoint: Path) -> None:
        self.inner.load(checkpoint)
