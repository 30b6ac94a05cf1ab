"""The samples of one evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..generation.sampling import Writer
from ..generation.settings import Ids, Sampling, derived_seed
from ..generation.student import Snapshot, StudentWriter
from ..rollouts.tools import ToolUse
from ..types import Row


@dataclass
class EvaluationSampler:
    """The same prompts get the same seed at every evaluation. All ranks must make the same calls."""

    student: StudentWriter
    teacher: Writer | None
    sampling: Sampling
    seed: int
    tools: ToolUse | None = None
    has_answers: bool = True  # Whether any row of the evaluation set has one.

    @cached_property
    def frozen(self) -> Snapshot:
        """The student is gathered at most once an evaluation."""
        return self.student.frozen()

    def _seed(self, rows: Sequence[Row]) -> int:
        return derived_seed("eval", self.seed, repr([row.prompt for row in rows]))

    def answered(self, rows: Sequence[Row]) -> list[Row]:
        """By the student."""
        if self.tools is not None:
            return self.tools.answered(self.frozen, rows, self.sampling, self._seed(rows))
        completions = self.frozen.completions(rows, self.sampling, self._seed(rows))
        return [row.completed(ids, "student") for row, ids in zip(rows, completions, strict=True)]

    def teachers_completions(self, rows: Sequence[Row]) -> Ids:
        assert self.teacher is not None
        return self.teacher.completions(rows, self.sampling, self._seed(rows))
