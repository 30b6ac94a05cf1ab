"""The study's tables, from the runs that are kept."""

import json
import math
import statistics
from pathlib import Path
from typing import Any

from scipy.stats import t as student_t

from .grounds import GROUNDS
from .methods import METHODS, Options

FILE = Path(__file__).parents[1] / "results/study.jsonl"
Run = dict[str, Any]


def kept() -> list[Run]:
    return [json.loads(line) for line in FILE.read_text().splitlines()] if FILE.exists() else []


def runs_of(task: str, method: str, split: str = "test") -> list[Run]:
    found = [run for run in kept() if (run["task"], run["method"], run["split"]) == (task, method, split)]
    return sorted(found, key=lambda run: run["seed"])


def last_score(run: Run) -> float:
    return run["curve"][-1][1]


def best_score(run: Run) -> float:
    return max(score for _, score in run["curve"])


def mean_score(task: str, method: str) -> float:
    return statistics.fmean(map(last_score, runs_of(task, method)))


def chosen_setting(task: str, name: str) -> Options:
    """By the last score on the validation split. Of equal ones, the one that got there sooner wins."""
    method = METHODS[task][name]
    if len(method.settings) == 1:
        return method.settings[0]
    runs = runs_of(method.tuned_on or task, name, "validation")
    return max(runs, key=lambda run: (last_score(run), sum(score for _, score in run["curve"])))["setting"]


def paired(ours: list[Run], theirs: list[Run]) -> str:
    """The mean difference over the seeds, with Student's 95% interval. It is bold if that leaves out 0."""
    differences = [last_score(one) - last_score(other) for one, other in zip(ours, theirs, strict=True)]
    mean, count = statistics.fmean(differences), len(differences)
    reach = student_t.ppf(0.975, count - 1) * statistics.stdev(differences) / count**0.5
    text = f"{mean:+.3f} ({mean - reach:+.3f} to {mean + reach:+.3f})"
    return f"**{text}**" if abs(mean) > reach else text


def _seconds_to(goal: float, run: Run) -> float:
    return next((seconds for seconds, score in run["curve"] if score >= goal), math.inf)


def time_against(ours: list[Run], theirs: list[Run]) -> str:
    """Our time to their best score, as a share of their time to it. It is the median over the seeds."""
    pairs = zip(ours, theirs, strict=True)
    share = statistics.median(_seconds_to(best_score(b), a) / _seconds_to(best_score(b), b) for a, b in pairs)
    return f"{share:.1f}" if math.isfinite(share) else "never"


def _cells(task: str, name: str) -> dict[str, str]:
    runs, method = runs_of(task, name), METHODS[task][name]
    score, base, teacher = (mean_score(task, each) for each in (name, method.student, "teacher"))
    rivals, trls = runs_of(task, method.rival), runs_of(task, "trl")
    has_rival = method.rival != name and len(rivals) == len(runs)
    cells = {
        "Method": name,
        "Score": f"{score:.3f}",
        "Gap closed": f"{(score - base) / (teacher - base):.0%}",
        "Against its rival": f"{method.rival}: {paired(runs, rivals)}" if has_rival else "",
        "Steps": f"{statistics.median(run['steps'] for run in runs):.0f}",
    }
    if GROUNDS[task].points > 1:
        cells["Largest fall"] = f"{max(best_score(run) - last_score(run) for run in runs):.3f}"
        cells["Time to TRL's best"] = time_against(runs, trls) if len(trls) == len(runs) else ""
    return cells


def table(task: str) -> str:
    """It is empty until some method has run with all seeds."""
    rows = [_cells(task, name) for name in METHODS[task] if len(runs_of(task, name)) == len(GROUNDS[task].seeds)]
    if not rows:
        return ""
    lines = [f"| {' | '.join(cells)} |" for cells in (rows[0], *(row.values() for row in rows))]
    base, teacher = mean_score(task, "base"), mean_score(task, "teacher")
    opening = f"On `{task}` the base scores {base:.3f} and the teacher {teacher:.3f}.\n"
    return "\n".join([opening, lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def tables() -> str:
    return "\n\n".join(filter(None, map(table, GROUNDS)))
