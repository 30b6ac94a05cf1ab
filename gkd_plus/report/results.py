"""The base model, the student and the teacher of one run, side by side."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ..metrics import json_fields, translation
from ..metrics.direction import lower_is_better
from ..metrics.labels import MACRO_F1, Confusion, confusion
from .scores import Score, score_of
from .stored import FORGETTING, Stored, read_costs, read_models, read_samples, read_steps

BEHAVIOUR = ("stop_rate", "length", "repetition", "divergence")  # Measures of a sample that say nothing of the task.
TEXT_METRICS = ("answer_match", "exact_match", "rougeL", "rouge1", "rouge2")  # A stored run may have them unasked.
OVER_TOKENS = ("divergence", "acceptance_rate")  # Their means are over tokens, and all others over rows.
_STATE = "trainer_state.json"


def is_of_a_group(logged: str) -> bool:
    return "/" in logged.partition("sample_")[2]


def confusion_of(rows: Sequence[Stored]) -> Confusion | None:
    answered = [row for row in rows if row["reference"] and row.get("is_label", True)]
    return confusion([row["completion"] for row in answered], [row["reference"] for row in answered])


def corpus_score_of(rows: Sequence[Stored], metric: str) -> Score | None:
    """None for a metric that is a mean over rows."""
    scored = [row for row in rows if metric in row["scores"] and row["reference"]]
    if metric not in translation.NAMES or not scored:
        return None
    value, reach = translation.corpus_score(metric, *([row[x] for row in scored] for x in ("completion", "reference")))
    return Score(value, max(0.0, value - reach), value + reach)


@dataclass(frozen=True)
class Column:
    """One model's samples."""

    role: str  # `base`, `student` or `teacher`.
    step: int | None  # None if they were not drawn during training.
    rows: list[Stored]

    def values(self, metric: str) -> list[float]:
        return [row["scores"][metric] for row in self.rows if metric in row["scores"]]

    @cached_property
    def confusion(self) -> Confusion | None:
        return confusion_of(self.rows)

    @cached_property
    def row_groups(self) -> list[str | None]:
        """Each row's: that of `eval_group_by`, or else its label."""
        if self.confusion is None or any("group" in row for row in self.rows):
            return [row.get("group") for row in self.rows]
        labels = iter(self.confusion.of_rows)
        return [next(labels) if row["reference"] else None for row in self.rows]

    @cached_property
    def groups(self) -> dict[str, "Column"]:
        found: dict[str, Column] = {}
        for group, row in zip(self.row_groups, self.rows, strict=True):
            if group is not None:
                found.setdefault(group, replace(self, rows=[])).rows.append(row)
        return found

    def score(self, metric: str) -> Score | None:
        if metric == MACRO_F1 and not self.values(metric) and self.confusion is not None:
            return Score(self.confusion.macro_f1, *self.confusion.macro_f1_interval())
        if not (values := self.values(metric)):
            return None
        score = score_of(values, self.values("length") if metric in OVER_TOKENS else None)
        score = corpus_score_of(self.rows, metric) or score
        coverage = f"{len(values):,} of {len(self.rows):,} rows" if len(values) < len(self.rows) else ""
        return replace(score, coverage=coverage)


@dataclass(frozen=True)
class Run:
    name: str
    history: list[Stored]
    models: Stored
    columns: list[Column]
    sets: dict[str, "Run"] = field(default_factory=dict)  # The same models on each further evaluation set.
    forgetting: Column | None = None  # The student on prompts outside the task.
    costs: Stored = field(default_factory=dict)  # By role.
    steps_taken: Stored = field(default_factory=dict)  # By the name of a stage or of an export.

    @property
    def steps(self) -> int:
        return max((entry["step"] for entry in self.history), default=0)

    @cached_property
    def _measured(self) -> list[str]:
        return list(dict.fromkeys(name for column in self.columns for row in column.rows for name in row["scores"]))

    @property
    def _fields(self) -> list[str]:
        return [name for name in self._measured if name.startswith(json_fields.PREFIX)]

    @property
    def task_metrics(self) -> list[str]:
        """Those that were asked for, or else the usual ones that apply."""
        found = self._measured
        asked = [name for name in self.models.get("metrics", ()) if name in found]
        asked += [name for name in found if name not in (*asked, *BEHAVIOUR, *TEXT_METRICS, *self._fields)]
        return asked or [name for name in TEXT_METRICS[:3] if name in found]

    @property
    def metric(self) -> str:
        """The one that the verdict is about. It is empty if there is none."""
        return next(iter(self.task_metrics), "")

    @property
    def sign(self) -> int:
        """Times this, a higher score of that metric is a better one."""
        return -1 if lower_is_better(self.metric) else 1

    @cached_property
    def table(self) -> dict[str, list[Score | None]]:
        """For each metric, the task's first, a score for each column."""
        names = *self.task_metrics, MACRO_F1, *self._fields, *BEHAVIOUR
        rows = {name: [column.score(name) for column in self.columns] for name in names}
        return {name: scores for name, scores in rows.items() if any(scores)}

    def column(self, role: str) -> Column | None:
        return next((column for column in self.columns if column.role == role), None)

    def score(self, role: str, metric: str) -> Score | None:
        return column.score(metric) if (column := self.column(role)) else None

    @cached_property
    def groups(self) -> dict[str, Column]:
        """The student's that have a score, from the worst."""
        student = self.column("student")
        scores = {name: each.score(self.metric) for name, each in (student.groups if student else {}).items()}
        ordered = sorted((self.sign * score.mean, name) for name, score in scores.items() if score)
        return {name: student.groups[name] for _, name in ordered} if student else {}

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
    if history is None and not columns and not read_steps(folder):
        raise ValueError(f"{folder} has no {_STATE}. Give a run's `output_dir`, after `trainer.save_state()`.")
    sets = _further_sets(found)
    forgetting = next(iter(sets.pop(FORGETTING, ())), None)
    further = {name: Run(name, [], models, own) for name, own in sets.items()}
    return Run(
        folder.resolve().name,
        history or [],
        models,
        columns,
        further,
        forgetting,
        read_costs(folder),
        read_steps(folder),
    )


def _further_sets(found: list[Stored]) -> dict[str, list[Column]]:
    sets: dict[str, list[Column]] = {}
    for samples in found:
        role, _, name = samples["name"].partition("@")
        if name:
            sets.setdefault(name, []).append(Column(role, None, samples["rows"]))
    return sets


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
