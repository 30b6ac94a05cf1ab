"""GKD's mix of the student's samples with the teacher's, or with the data set's answers.

Choices and seeds are functions of the step, not of any generator's state. Ranks thus agree without talking, and a
resumed run repeats an unbroken one.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from ..distributed import rank
from ..generation.sampling import Writer
from ..generation.settings import Sampling, derived_seed
from ..generation.student import ChangingWriter
from ..types import Row, Source
from .tools import ToolUse


def choose_source(seed: int, step: int, micro_batch: int, lmbda: float, seq_kd: bool) -> Source:
    if random.Random(derived_seed("source", seed, step, micro_batch)).random() < lmbda:
        return "student"
    return "teacher" if seq_kd else "dataset"


@dataclass
class SampledRollout:
    """Each micro-batch has one source. Each model samples once, for all of its micro-batches together."""

    student: ChangingWriter
    teacher: Writer | None
    sampling: Sampling
    lmbda: float = 1.0
    seq_kd: bool = False
    seed: int = 0
    tools: ToolUse | None = None

    def rows(self, batches: Sequence[list[Row]], step: int) -> list[list[Row]]:
        sources = [choose_source(self.seed, step, i, self.lmbda, self.seq_kd) for i in range(len(batches))]
        result = list(batches)
        writers: dict[Source, Writer | None] = {"student": self.student, "teacher": self.teacher}
        for source, writer in writers.items():
            if source not in sources:
                continue
            if writer is None:
                raise ValueError(
                    "`seq_kd` needs a teacher that has a `completions` method. Give it one, or turn that off."
                )
            # A rank that has only fillers still takes part, because a sharded model needs it.
            chosen = [i for i, rows in enumerate(batches) if sources[i] == source and rows[0].source != "filler"]
            rows = [row for i in chosen for row in batches[i]]
            answered = iter(self._answered(writer, rows, source, derived_seed(source, self.seed, step, rank())))
            for i in chosen:
                result[i] = [next(answered) for _ in batches[i]]
        return result

    def _answered(self, writer: Writer, rows: list[Row], source: Source, seed: int) -> list[Row]:
        if self.tools is not None and source == "student":
            return self.tools.answered(self.student.frozen(), rows, self.sampling, seed)
        completions = writer.completions(rows, self.sampling, seed)
        return [row.completed(ids, source) for row, ids in zip(rows, completions, strict=True)]
