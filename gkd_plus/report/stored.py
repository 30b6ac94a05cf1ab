"""The files in which a run records its samples and names its models."""

import json
from pathlib import Path
from typing import Any

from ..core.formats import read_versioned, versioned
from ..output.folder import RunFolder

SAMPLES, MODELS, COSTS = "samples", "gkd_plus_models.json", "gkd_plus_costs.json"
STEPS = "gkd_plus_steps.json"
FORGETTING = "forgetting"  # The set of prompts outside the task, whose references are the base's answers.

Stored = dict[str, Any]


def write_samples(run: Path, name: str, step: int, records: list[Stored]) -> None:
    """For a further evaluation set, `name` is `ROLE@SET`."""
    (run / SAMPLES).mkdir(parents=True, exist_ok=True)
    (run / SAMPLES / f"{name}-{step}.json").write_text(versioned({"name": name, "step": step, "rows": records}))


def read_samples(run: Path) -> list[Stored]:
    """A run's evaluations, in order of step. The folder may also hold files of the user's."""
    found = filter(None, map(_read, sorted((run / SAMPLES).glob("*.json"))))
    return sorted(found, key=lambda samples: samples["step"])


def write_models(run: Path, models: Stored) -> None:
    """`models` has the `student`, the `teacher`, the `saved_step`, the names of the task `metrics`, and `settings`."""
    (run / MODELS).write_text(versioned(models, indent=1))


def read_models(run: Path) -> Stored:
    """Empty for a run that has saved no model, or that an earlier release saved."""
    return _read(run / MODELS) or {}


def write_costs(run: Path, role: str, costs: Stored) -> None:
    """A model's `parameters` and `tokens_a_second`. They differ each time, so those that they replace are not kept."""
    _replace(run, COSTS, versioned(read_costs(run) | {role: costs}, indent=1))


def read_costs(run: Path) -> Stored:
    return _read(run / COSTS) or {}


def write_step(run: Path, name: str, line: Stored) -> None:
    """The scores and costs of a stage's student, or of an export."""
    _replace(run, STEPS, versioned({"steps": read_steps(run) | {name: line}}))


def read_steps(run: Path) -> Stored:
    return (_read(run / STEPS) or {}).get("steps", {})  # type: ignore[no-any-return]


def _replace(run: Path, name: str, text: str) -> None:
    folder = RunFolder(run)
    folder.go_on()
    with folder.writing() as place:
        (place / name).write_text(text)


def _read(path: Path) -> Stored | None:
    try:
        return read_versioned(path)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        return None
