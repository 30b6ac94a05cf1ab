"""The teacher of a run that has none."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from ..types import Row, Scores, Teacher


class NoTeacher(Teacher):
    provides = frozenset[str]()

    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> AbstractContextManager[Scores]:
        return nullcontext(Scores())
