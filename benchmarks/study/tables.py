"""The study's tables, from the runs that are kept."""

import json
import statistics
from pathlib import Path
from typing import Any

from scipy.stats import t as student_t

from .methods import METHODS, Options
from .tasks import TASKS

FILE = Path(__file__).parents[1] / "results/study.jsonl"
SEEDS = range(5)
Run = dict[str, Any]


def kept() -> list[Run]:
    return [json.loads(line) for line in FILE.read_text().splitlines()] if FILE.exists() else []


def runs_of(task: str, method: str, split: str) -> list[Run]:
    found = [run for run in kept() if (run["task"], run["method"], run["split"]) == (task, method, split)]
    return sorted(found, key=lambda run: run["seed"])


def last_score(run: Run) -> float:
    return run["curve"][-1][1]


def chosen_setting(task: str, method: str) -> Options:
    """By the last score on the validation split. Of equal ones, the one that got there sooner wins."""
    runs = runs_of(task, method, "validation")
    return max(runs, key=lambda run: (last_score(run), sum(score for _, score in run["curve"])))["setting"]


def paired(ours: list[Run], theirs: list[Run]) -> str:
    """The mean difference over the seeds, with Student's 95% interval. It is bold if that leaves out 0."""
    differences = [last_score(one) - last_score(other) for one, other in zip(ours, theirs, strict=True)]
    mean, count = statistics.fmean(differences), len(differences)
    reach = student_t.ppf(0.975, count - 1) * statistics.stdev(differences) / count**0.5
    text = f"{mean:+.3f} ({mean - reach:+.3f} to {mean + reach:+.3f})"
    return f"**{text}**" if abs(mean) > reach else text


def _row(task: str, name: str) -> str:
    runs, method = runs_of(task, name, "test"), METHODS[name]
    score, base, teacher = (
        statistics.fmean(map(last_score, runs_of(task, each, "test"))) for each in (name, method.student, "teacher")
    )
    rivals = runs_of(task, method.rival, "test")
    fall = max(max(score for _, score in run["curve"]) - last_score(run) for run in runs)
    cells = [
        name,
        f"{score:.3f}",
        f"{(score - base) / (teacher - base):.0%}",
        f"{method.rival}: {paired(runs, rivals)}" if method.rival != name and len(rivals) == len(runs) else "",
        f"{fall:.3f}",
        f"{statistics.median(run['steps'] for run in runs):.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def table(task: str) -> str:
    base, teacher = (statistics.fmean(map(last_score, runs_of(task, name, "test"))) for name in ("base", "teacher"))
    lines = [
        f"On `{task}` the base scores {base:.3f} and the teacher {teacher:.3f}.\n",
        "| Method | Score | Gap closed | Against its rival | Largest fall | Steps |",
        "|---|---|---|---|---|---|",
    ]
    return "\n".join(lines + [_row(task, name) for name in METHODS if len(runs_of(task, name, "test")) == len(SEEDS)])


def tables() -> str:
    return "\n\n".join(table(task) for task in TASKS if len(runs_of(task, "teacher", "test")) == len(SEEDS))
