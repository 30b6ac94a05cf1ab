"""`gkd-plus report`: one self-contained HTML page about a run, or about several."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment

from ..metrics.direction import lower_is_better
from ..metrics.labels import NO_LABEL
from ..output.folder import RunFolder
from .charts import charts
from .collapse import CollapseWatch
from .results import Column, Run, read_run
from .steps import steps_table
from .stored import Stored
from .trials import Sweep
from .verdict import verdict

_SHOWN, _FAILURES_OF_A_GROUP, _MOST_FAILURES = 8, 20, 400
_ONLY_NAMES = ("`output_dir`", "`run_name`", "`logging_dir`", "`resume_from_checkpoint`")
_TIMES = {"generate": "sampling", "teacher": "teacher forward", "student": "student forward, loss and backward"}


def write_report(folders: list[Path], output: Path | None = None) -> Path:
    runs = [read_run(folder) for folder in folders]
    if len({run.name for run in runs}) < len(runs):
        runs = [replace(run, name=str(folder)) for run, folder in zip(runs, folders, strict=True)]
    page = _page(runs, runs)
    if output is None and len(folders) == 1:
        folder = RunFolder(folders[0])
        folder.go_on()
        with folder.writing() as place:
            (place / "report.html").write_text(page, encoding="utf-8", errors="replace")
        return folders[0] / "report.html"
    output = output or Path("comparison.html")
    output.write_text(page, encoding="utf-8", errors="replace")
    return output


def sweep_page(sweep: Sweep) -> str:
    """The winner's own report, below all trials, and with their curves."""
    trials = [read_run(trial.folder) for trial in sweep.trials if trial.score is not None]
    return _page([read_run(sweep.winner.folder)], trials, sweep)


def _page(runs: list[Run], drawn: list[Run], sweep: Sweep | None = None) -> str:
    """The curves are of the runs that are `drawn`."""
    template = Environment(autoescape=True).from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
    leading, others = charts(drawn)
    prompts = {tuple(sorted(row["prompt"] for row in run.columns[0].rows)) for run in runs if run.columns}
    return template.render(
        runs=runs,
        drawn=drawn,
        sweep=sweep,
        verdict=verdict(runs[0]),
        steps=steps_table(runs[0]),
        no_label=NO_LABEL,
        metrics=list(dict.fromkeys(name for run in runs for name in run.task_metrics)),
        differences=_differences(runs),
        same_prompts=len(prompts) < 2,
        warnings=[(run.name, warning) for run in runs for warning in _warnings(run)],
        leading=leading,
        others=others,
        times=_times(runs[0]) if len(runs) == 1 else [],
        **_samples(runs),
    )


def _differences(runs: list[Run]) -> dict[str, list[str]]:
    """Each run's value of the settings that differ. A run of an earlier release has recorded only its models."""
    models = [
        {f"the {role}": run.models[role] for role in ("student", "teacher") if role in run.models} for run in runs
    ]
    settings = [named | run.models.get("settings", {}) for run, named in zip(runs, models, strict=True)]
    names = dict.fromkeys(name for each in settings for name in each if name not in _ONLY_NAMES)
    differing = [name for name in names if len({each[name] for each in settings if name in each}) > 1]
    return {name.strip("`"): [each.get(name, "") for each in settings] for name in differing}


def _warnings(run: Run) -> list[str]:
    watch = CollapseWatch()
    return [warning for entry in run.history for warning in watch.observe(entry["step"], entry)]


def _times(run: Run) -> list[Stored]:
    logged = [entry for entry in run.history if "time/student" in entry]
    means = {key: sum(entry[f"time/{key}"] for entry in logged) / len(logged) for key in _TIMES} if logged else {}
    return [{"key": k, "name": _TIMES[k], "seconds": v, "share": v / sum(means.values())} for k, v in means.items()]


def _samples(runs: list[Run]) -> Stored:
    """The first rows, and some that a student gets wrong."""
    metric = next((name for run in runs for name in run.task_metrics), "")
    titled = [(column.role.capitalize(), column) for column in runs[0].columns]
    if len(runs) > 1:
        titled = [(run.name, column) for run in runs for column in run.columns if column.role == "student"]
        titled += [("Teacher", column) for column in runs[0].columns if column.role == "teacher"]
    columns = [column for _, column in titled]
    right_or_wrong = all(set(column.values(metric)) <= {0, 1} for column in columns)
    groups = zip(*(column.rows for column in columns), strict=False)
    rows = [group for group in groups if len({row["prompt"] for row in group}) == 1]
    values = sorted(
        value for group in rows for row in group for _, value in row.get("tokens", ()) if math.isfinite(value)
    )
    return {
        "titled": titled,
        "metric": metric,
        "right_or_wrong": right_or_wrong,
        "samples": rows[:_SHOWN],
        "failures": _failures(columns, metric),
        "darkest": values[int(0.98 * len(values))] if values else 0,
    }


def _has_failed(row: Stored, metric: str) -> bool:
    """On a scale from 0 to 1, by being on the worse side of a half."""
    score = row["scores"].get(metric, 0.5)
    return bool(score > 0.5 if lower_is_better(metric) else score < 0.5)


def _failures(columns: list[Column], metric: str) -> list[Stored]:
    """By group, from the one that fails most often."""
    students = [index for index, column in enumerate(columns) if column.role == "student"]
    if not students or not all(0 <= value <= 1 for column in columns for value in column.values(metric)):
        return []
    groups, failed = columns[students[0]].row_groups, defaultdict(list)
    for group, *rows in zip(groups, *(column.rows for column in columns), strict=False):
        if len({row["prompt"] for row in rows}) == 1 and any(_has_failed(rows[i], metric) for i in students):
            failed[group].append(rows)
    sizes, shown = Counter(groups), min(_FAILURES_OF_A_GROUP, _MOST_FAILURES // max(1, len(failed)))
    found = [{"group": x, "count": len(rows), "of": sizes[x], "rows": rows[:shown]} for x, rows in failed.items()]
    return sorted(found, key=lambda each: -each["count"] / each["of"])
