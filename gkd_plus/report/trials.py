"""What a sweep has tried."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Trial:
    folder: Path
    values: dict[str, str]  # Of the options that vary.
    score: float | None  # On the validation rows. None if it diverged.
    is_finished: bool

    @property
    def outcome(self) -> str:
        return "diverged" if self.score is None else "finished" if self.is_finished else "stopped early"


@dataclass(frozen=True)
class Sweep:
    metric: str
    trials: list[Trial]
    winner: Trial
