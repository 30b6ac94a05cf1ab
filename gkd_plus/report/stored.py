"""The files in which a run records its samples and names its models."""

import json
from pathlib import Path
from typing import Any

SAMPLES, MODELS, VERSION = "samples", "gkd_plus_models.json", 1

Stored = dict[str, Any]


def write_samples(run: Path, name: str, step: int, records: list[Stored]) -> None:
    (run / SAMPLES).mkdir(parents=True, exist_ok=True)
    stored = {"format_version": VERSION, "name": name, "step": step, "rows": records}
    (run / SAMPLES / f"{name}-{step}.json").write_text(json.dumps(stored))


def read_samples(run: Path) -> list[Stored]:
    """A run's evaluations, in order of step. The folder may also hold files of the user's."""
    found = filter(None, map(_read, sorted((run / SAMPLES).glob("*.json"))))
    return sorted(found, key=lambda samples: samples["step"])


def write_models(run: Path, models: Stored) -> None:
    """`models` has the `student`, the `teacher`, the `saved_step`, and the names of the task `metrics`."""
    (run / MODELS).write_text(json.dumps({"format_version": VERSION, **models}, indent=1))


def read_models(run: Path) -> Stored:
    """Empty for a run that has saved no model, or that an earlier release saved."""
    return (_read(run / MODELS) if (run / MODELS).is_file() else None) or {}


def _read(path: Path) -> Stored | None:
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format_version"]
    except (ValueError, KeyError, TypeError):
        return None
    if version != VERSION:
        raise ValueError(f"{path} was written by a later gkd_plus. Upgrade the package.")
    return stored
