"""The samples of one evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedModel

from ..generation.sampling import Ids, Sampling, Writer, derived_seed
from ..generation.student import StudentWriter
from ..types import Row


@dataclass
class EvaluationSampler:
    """The same prompts get the same seed at every evaluation. All ranks must make the same calls."""

    student: StudentWriter
    teacher: Writer | None
    sampling: Sampling
    seed: int

    @cached_property
    def snapshot(self) -> PreTrainedModel:
        """The student is gathered at most once an evaluation."""
        return self.student.snapshot()

    def completions(self, rows: Sequence[Row], source: str = "student") -> Ids:
        seed = derived_seed("eval", self.seed, repr([row.prompt for row in rows]))
        if source == "student":
            return self.student.completions(rows, self.sampling, seed, self.snapshot)
        assert self.teacher is not None
        return self.teacher.completions(rows, self.sampling, seed)
