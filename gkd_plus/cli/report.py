"""`gkd-plus report`: one self-contained HTML page about a run."""

import json
import math
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment
from transformers.trainer import TRAINER_STATE_NAME

from ..evaluation.samples import read_samples
from ..runs.integrity import last_finished_checkpoint

_NOT_CURVES = ("step", "epoch", "time/", "train_", "total_", "share/", "num_")
_MOST_POINTS = 400


def write_report(run: Path, output: Path | None = None) -> Path:
    state = run if (run / TRAINER_STATE_NAME).is_file() else last_finished_checkpoint(run)
    if state is None:
        raise ValueError(f"{run} has no {TRAINER_STATE_NAME}. Give a run's `output_dir`, after `trainer.save_state()`.")
    history = json.loads((state / TRAINER_STATE_NAME).read_text())["log_history"]
    template = Environment(autoescape=True).from_string(
        (files(__package__) / "report.html").read_text(encoding="utf-8")
    )
    page = template.render(
        name=run.resolve().name,
        steps=max((entry["step"] for entry in history), default=0),
        curves=_curves(history),
        times=_times(history),
        **_samples(read_samples(run)),
    )
    output = output or run / "report.html"
    output.write_text(page, encoding="utf-8")
    return output


def _curves(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One chart a metric, with its training and evaluation series together."""
    charts: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for entry in history:
        for key, value in entry.items():
            skipped = (
                key.startswith(_NOT_CURVES) and key != "share/student" or key.endswith(("runtime", "second", "_time"))
            )
            if not skipped and isinstance(value, int | float) and math.isfinite(value):
                series = charts.setdefault(key.removeprefix("eval_"), {})
                series.setdefault("eval" if key.startswith("eval_") else "train", []).append((entry["step"], value))
    last = max([1, *(entry["step"] for entry in history)])
    first = ("loss", "divergence", "cross_entropy", "hidden_loss", "sample_divergence")
    curves = []
    for name in sorted(charts, key=lambda name: first.index(name) if name in first else len(first)):
        values = [value for points in charts[name].values() for _, value in points]
        low, high = min(values), max(values)
        lines = {
            kind: [
                (
                    round(46 + 204 * step / last, 1),
                    round(100 - 90 * ((value - low) / (high - low) if high > low else 0.5), 1),
                )
                for step, value in points[:: math.ceil(len(points) / _MOST_POINTS)]
            ]
            for kind, points in charts[name].items()
        }
        curves.append({"name": name, "low": low, "high": high, "lines": lines})
    return curves


def _times(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    logged = [entry for entry in history if "time/student" in entry]
    parts = {"generate": "sampling", "teacher": "teacher forward", "student": "student forward, loss and backward"}
    means = {key: sum(entry[f"time/{key}"] for entry in logged) / len(logged) for key in parts} if logged else {}
    return [{"key": k, "name": parts[k], "seconds": v, "share": v / sum(means.values())} for k, v in means.items()]


def _samples(found: list[dict[str, Any]]) -> dict[str, Any]:
    """Before and after, from evaluations during training or else from `gkd-plus eval`."""
    during = [samples for samples in found if samples["name"].startswith("eval")]
    during = [samples for samples in during if samples["name"] == during[0]["name"]]
    ends = {f"Step {samples['step']}": samples["rows"] for samples in during[:1] + during[-1:]}
    afterwards = {s["name"].capitalize(): s["rows"] for name in ("base", "student") for s in found if s["name"] == name}
    ends = afterwards if len(ends) < len(afterwards) else ends
    rows = [rows for rows in zip(*ends.values(), strict=False) if "tokens" in rows[0]]
    values = sorted(value for group in rows for row in group for _, value in row["tokens"] if math.isfinite(value))
    return {"labels": list(ends), "rows": rows, "darkest": max(values[int(0.98 * len(values))] if values else 0, 1e-9)}
