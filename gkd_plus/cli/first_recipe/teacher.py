"""Whether the teacher can do the task, from a few of the file's rows."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from ...config.encoders import encoder_of
from ...config.plan import Plan
from ...core.launch import lone_accelerator
from ...data.batching.collator import RowCollator
from ...evaluation.samples import Task, evaluate
from ...generation.of_plan import sampling_of
from ...metrics.functions import resolve_metrics
from ...metrics.text import plain_label
from ...report.stored import Stored
from ...types import Row
from ...wiring.parts import loaded_with
from .data import Data

_LEAST = {
    "token_f1": 0.15,
    "chrf": 20,
}  # A good free answer shares few words with another. Any other score must pass a half.


@dataclass(frozen=True)
class TeachersScore:
    metric: str
    records: list[Stored]
    has_labels: bool

    @property
    def score(self) -> float:
        """Each label counts the same, so that a teacher which always gives the commonest one does not pass."""
        groups = defaultdict(list)
        for record in self.records:
            groups[plain_label(record["reference"]) if self.has_labels else ""].append(record["scores"][self.metric])
        return statistics.fmean(map(statistics.fmean, groups.values()))

    @property
    def is_able(self) -> bool:
        return self.score > _LEAST.get(self.metric, 0.5)

    @property
    def is_often_wrong(self) -> bool:
        """Only a metric of right or wrong can tell."""
        return self.metric not in _LEAST and self.score < 0.9

    @property
    def has_own_wording(self) -> bool:
        """Whether most of its answers differ from the file's, as `4 + 7 = 11` does from `11`."""
        same = [plain_label(record["completion"]) == plain_label(record["reference"]) for record in self.records]
        return statistics.fmean(same) < 0.5

    def __str__(self) -> str:
        said = f"On {len(self.records)} rows, the teacher's {self.metric} is {self.score:.2f}"
        said += ", as a mean over the labels." if self.has_labels else "."
        if self.is_able:
            return said
        worst = min(self.records, key=lambda record: record["scores"][self.metric])
        said += f" It cannot do this task as it is put. For {worst['reference'][:100]!r} it wrote"
        said += f" {worst['completion'][:100]!r}."
        if statistics.fmean(record["scores"]["stop_rate"] for record in self.records) < 0.5:
            said += " Most of its answers were too long to finish."
        return f"{said} Try an `--instruction`, a `--teacher_system_prompt` or a larger teacher."


def score_teacher(plan: Plan, data: Data, count: int) -> TeachersScore:
    """The rows must have some answers."""
    rows = [
        row for row in RowCollator(encoder_of(plan, False), plan.batches).rows(list(data.prepared)) if row.supervised
    ]
    rows = _evenly_by_label(plan, rows)[:count] if data.labels else rows[:: max(1, len(rows) // count)][:count]
    teacher = plan.teacher.build(plan, loaded_with(plan, None, lone_accelerator(plan.args)))
    sampling, metric = sampling_of(plan, plan.student.generation_config).at_temperature(0), data.metrics[0][0]

    def answered(rows: Sequence[Row]) -> list[Row]:
        written = teacher.completions(rows, sampling, plan.args.seed)
        return [row.completed(ids, "teacher") for row, ids in zip(rows, written, strict=True)]

    task = Task(plan.student.tokenizer, sampling.stop_ids, plan.question_of, plan.answer_of)
    records = evaluate(answered, [rows], resolve_metrics([metric]), task)
    return TeachersScore(metric, [record for record in records if metric in record["scores"]], bool(data.labels))


def _evenly_by_label(plan: Plan, rows: list[Row]) -> list[Row]:
    by_label: dict[str | None, list[Row]] = {}
    for row in rows:
        by_label.setdefault(plan.answer_of(row), []).append(row)
    return list(filter(None, chain(*zip_longest(*by_label.values()))))
