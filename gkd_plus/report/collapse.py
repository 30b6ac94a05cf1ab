"""Notices from the logs that a student's samples have gone bad."""

import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

_TRAINING_LOGS = 4  # One step has few samples, so training's values are means over so many logs.
_ADVICE = (
    "Unless the teacher's samples are like that too, try a lower `learning_rate`, or fine-tune first with "
    "`cold_start: 0.5` (and `seq_kd: true` if the rows have no answers)."
)
_TOO_SHORT = (
    " If the teacher often needs more than `max_new_tokens`, raise that, or the student seldom sees an answer end."
)


def _has_collapsed(name: str, best: float, now: float) -> bool:
    if name == "stop_rate":
        return now <= best - 0.4
    return now >= best + 0.3 if name == "repetition" else now >= max(2.5 * best, best + 24)


@dataclass
class CollapseWatch:
    _recent: dict[str, deque[float]] = field(default_factory=dict)
    _best: dict[str, tuple[float, int]] = field(default_factory=dict)
    _reported: set[str] = field(default_factory=set)

    def observe(self, step: int, logs: Mapping[str, float]) -> list[str]:
        """A warning for each measure that has just left its best value far behind. Each is given once."""
        warnings = []
        for key, value in logs.items():
            prefix, found, name = key.rpartition("sample_")
            if not found or name not in ("stop_rate", "repetition", "length") or name in self._reported:
                continue
            recent = self._recent.setdefault(key, deque(maxlen=1 if prefix else _TRAINING_LOGS))
            recent.append(value)
            if len(recent) != recent.maxlen:
                continue
            now = statistics.fmean(recent)
            best, at = self._best.setdefault(key, (now, step))
            if now > best if name == "stop_rate" else now < best:
                self._best[key] = now, step
            elif _has_collapsed(name, best, now):
                self._reported.add(name)
                change = f"{name.replace('_', ' ')} went from {best:.2f} at step {at} to {now:.2f} at step {step}"
                advice = _ADVICE + (_TOO_SHORT if name == "stop_rate" else "")
                warnings.append(f"The student may be collapsing: its samples' {change}. {advice}")
        return warnings
