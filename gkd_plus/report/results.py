"""The base model, the student and the teacher of one run, side by side."""

import json
import math
import re
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from .stored import Stored, read_models, read_samples

BEHAVIOUR = ("stop_rate", "length", "repetition", "divergence")  # Measures of a sample that say nothing of the task.
TEXT_METRICS = ("answer_match", "exact_match", "rougeL", "rouge1", "rouge2")  # A stored run may have them unasked.
_STATE = "trainer_state.json"
_Z = 1.96


@dataclass(frozen=True)
class Score:
    """A mean over rows, with its 95% interval."""

    mean: float
    low: float
    high: float
    coverage: str = ""  # Such as "2 of 20 rows", unless it is over all of them.

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})"

    @property
    def value(self) -> str:
        return f"{self.mean:.{self._digits}f}"

    @property
    def interval(self) -> str:
        bounds = f"{self.low:.{self._digits}f} to {self.high:.{self._digits}f}"
        return f"{bounds}, {self.coverage}" if self.coverage else bounds

    @property
    def _digits(self) -> int:
        return 1 if abs(self.mean) >= 10 else 2 if self.high - self.low > 0.03 or self.low == self.high else 3


def score_of(values: list[float], weights: list[float] | None = None) -> Score:
    """Wilson's interval for a share of right answers, and the normal one for anything else."""
    count, mean = len(values), statistics.fmean(values, weights)
    if set(values) <= {0, 1} and weights is None:
        centre = (mean + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
        reach = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
        return Score(mean, max(0.0, centre - reach), min(1.0, centre + reach))
    shares = [weight / sum(weights) for weight in weights] if weights else [1 / count] * count
    variance = sum((share * (value - mean)) ** 2 for share, value in zip(shares, values, strict=True))
    reach = _Z * math.sqrt(variance * count / max(1, count - 1))
    return Score(mean, mean - reach if min(values) < 0 else max(0.0, mean - reach), mean + reach)


@dataclass(frozen=True)
class Column:
    """One model's samples."""

    role: str  # `base`, `student` or `teacher`.
    step: int | None  # None if they were not drawn during training.
    rows: list[Stored]

    def values(self, metric: str) -> list[float]:
        return [row["scores"][metric] for row in self.rows if metric in row["scores"]]

    def score(self, metric: str) -> Score | None:
        if not (values := self.values(metric)):
            return None
        score = score_of(values, self.values("length") if metric == "divergence" else None)  # Over tokens, as logged.
        coverage = f"{len(values):,} of {len(self.rows):,} rows" if len(values) < len(self.rows) else ""
        return replace(score, coverage=coverage)


@dataclass(frozen=True)
class Run:
    name: str
    history: list[Stored]
    models: Stored
    columns: list[Column]

    @property
    def steps(self) -> int:
        return max((entry["step"] for entry in self.history), default=0)

    @property
    def task_metrics(self) -> list[str]:
        """Those that were asked for, or else the usual ones that apply."""
        found = dict.fromkeys(name for column in self.columns for row in column.rows for name in row["scores"])
        asked = [name for name in self.models.get("metrics", ()) if name in found]
        asked += [name for name in found if name not in (*asked, *BEHAVIOUR, *TEXT_METRICS)]
        return asked or [name for name in TEXT_METRICS[:3] if name in found]

    @property
    def table(self) -> dict[str, list[Score | None]]:
        """For each metric, the task's first, a score for each column."""
        rows = {name: [column.score(name) for column in self.columns] for name in (*self.task_metrics, *BEHAVIOUR)}
        return {name: scores for name, scores in rows.items() if any(scores)}

    def score(self, role: str, metric: str) -> Score | None:
        return next((column.score(metric) for column in self.columns if column.role == role), None)

    @property
    def verdict(self) -> str:
        """One sentence on the first task metric."""
        metric = next(iter(self.task_metrics), "")
        base, student, teacher = (self.score(role, metric) for role in ("base", "student", "teacher"))
        if base is None or student is None:
            return ""
        said = f"Training took {metric} from {base.value} to {student.value}"
        said += f" on {student.coverage}" if student.coverage else ""
        if teacher is None or teacher.mean <= base.mean:
            return f"{said}."
        closed = (student.mean - base.mean) / (teacher.mean - base.mean)
        if closed > 1:
            return f"{said}, past the teacher's {teacher.value}."
        if closed <= 0:
            return f"{said}. The teacher has {teacher.value}."
        return f"{said}, which closes {closed:.0%} of the gap to the teacher's {teacher.value}."

    @property
    def description(self) -> str:
        if not self.models:
            return f"{self.steps:,} steps." if self.steps else ""
        teacher = f", distilled from {self.models['teacher']}" if self.models["teacher"] else ", fine-tuned"
        saved = self.models["saved_step"]
        which = "the last" if saved >= self.steps else f"the best of {self.steps:,}"
        return f"{self.models['student'] or 'A student'}{teacher}. The saved model is from step {saved:,}, {which}."


def read_run(
    folder: Path, history: list[Stored] | None = None, afterwards: bool = False, models: Stored | None = None
) -> Run:
    """Without a `history` or `models`, the folder's own are read. `afterwards` takes `gkd-plus eval`'s samples."""
    models = models or read_models(folder)
    found = [samples for samples in read_samples(folder) if not (afterwards and samples["name"].startswith("eval"))]
    columns = _columns(found, models.get("saved_step"))
    if history is None:
        history = _history(folder)
    if history is None and not columns:
        raise ValueError(f"{folder} has no {_STATE}. Give a run's `output_dir`, after `trainer.save_state()`.")
    return Run(folder.resolve().name, history or [], models, columns)


def _history(folder: Path) -> list[Stored] | None:
    checkpoints = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for place in [folder, *sorted(checkpoints, key=lambda path: -int(path.name.partition("-")[2]))]:
        try:
            return json.loads((place / _STATE).read_text())["log_history"]
        except (OSError, ValueError):
            continue
    return None


def _columns(found: list[Stored], saved_step: int | None) -> list[Column]:
    """From the evaluations during training, unless `gkd-plus eval` has since measured something else."""
    during = [samples for samples in found if samples["name"].startswith("eval")]
    by_step = {samples["step"]: samples["rows"] for samples in during if samples["name"] == during[0]["name"]}
    last = saved_step if saved_step in by_step else max(by_step, default=0)
    steps = {"base": 0, "student": last or -1}
    columns = [Column(role, step, by_step[step]) for role, step in steps.items() if step in by_step]
    named = {samples["name"]: Column(samples["name"], None, samples["rows"]) for samples in found}
    afterwards = [named[role] for role in ("base", "student") if role in named]
    if afterwards and list(map(_what_was_measured, afterwards)) != list(map(_what_was_measured, columns)):
        columns = afterwards
    if columns and "teacher" in named and _prompts(named["teacher"]) == _prompts(columns[0]):
        columns.append(named["teacher"])
    return columns


def _prompts(column: Column) -> list[str]:
    return [row["prompt"] for row in column.rows]


def _what_was_measured(column: Column) -> tuple[list[str], set[str]]:
    return _prompts(column), {name for row in column.rows for name in row["scores"]}
