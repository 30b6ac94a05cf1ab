"""The curves of one run or of several."""

import math
from dataclasses import dataclass

from .results import Run, is_of_a_group

Points = list[tuple[float, float]]

_NOT_CURVES = ("step", "epoch", "time/", "train_", "total_", "share/", "num_", "eval_num_", "base_", "student_")
_FIRST = ("loss", "sample_stop_rate", "sample_length", "sample_repetition", "sample_divergence", "entropy")
_MOST_POINTS, _MOST_LEADING = 400, 6
_LEFT, _WIDTH, _BOTTOM, _HEIGHT = 46, 204, 100, 90


@dataclass(frozen=True)
class Line:
    run: int
    is_eval: bool
    points: Points


@dataclass(frozen=True)
class Chart:
    name: str
    low: float
    high: float
    steps: int
    lines: list[Line]

    @property
    def moves(self) -> bool:
        return self.high - self.low > 0.05 * max(abs(self.high), abs(self.low), 0.2 * self.name.startswith("sample_"))


def charts(runs: list[Run]) -> tuple[list[Chart], list[Chart]]:
    """The few that matter and move, and the rest. Each has a metric's training and evaluation values together."""
    series: dict[str, dict[tuple[int, bool], Points]] = {}
    for index, run in enumerate(runs):
        for entry in run.history:
            for key, value in entry.items():
                if _is_curve(key) and isinstance(value, int | float) and math.isfinite(value):
                    lines = series.setdefault(key.removeprefix("eval_"), {})
                    lines.setdefault((index, key.startswith("eval_")), []).append((entry["step"], value))
    steps = max(1, *(run.steps for run in runs))
    found = {name: _chart(name, lines, steps) for name, lines in series.items()}
    wanted = dict.fromkeys([*(f"sample_{name}" for run in runs for name in run.task_metrics), *_FIRST])
    leading = [found[name] for name in wanted if name in found and found[name].moves][:_MOST_LEADING]
    return leading, [chart for chart in found.values() if chart not in leading]


def _is_curve(key: str) -> bool:
    if is_of_a_group(key):
        return False
    return key == "share/student" or not (key.startswith(_NOT_CURVES) or key.endswith(("runtime", "second", "_time")))


def _chart(name: str, series: dict[tuple[int, bool], Points], steps: int) -> Chart:
    values = [value for points in series.values() for _, value in points]
    low, high = min(values), max(values)

    def placed(step: float, value: float) -> tuple[float, float]:
        height = (value - low) / (high - low) if high > low else 0.5
        return round(_LEFT + _WIDTH * step / steps, 1), round(_BOTTOM - _HEIGHT * height, 1)

    lines = [
        Line(run, is_eval, [placed(*point) for point in points[:: math.ceil(len(points) / _MOST_POINTS)]])
        for (run, is_eval), points in series.items()
    ]
    return Chart(name, low, high, steps, lines)
