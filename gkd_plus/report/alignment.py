"""Notices from the logs that few of the student's tokens meet a teacher's that has another tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_LOW = 0.8


@dataclass
class AlignmentWatch:
    _reported: set[str] = field(default_factory=set)

    def observe(self, step: int, logs: Mapping[str, float]) -> list[str]:
        """One warning for each teacher."""
        low = {key: x for key, x in logs.items() if key.endswith("aligned_share") and x < _LOW}
        new = sorted(low.keys() - self._reported)
        self._reported.update(new)
        return [
            f"Only {low[key]:.0%} of the student's tokens get a signal from the teacher (`{key}` at step {step}). "
            "The others are invalid UTF-8, text that the teacher's tokenizer changes, or beyond `teacher_max_length`. "
            "`gkd-plus inspect` shows how a row is aligned."
            for key in new
        ]
