"""Means over rows and differences between two models, with their 95% intervals."""

import math
import statistics
from dataclasses import dataclass

_Z = 1.96


@dataclass(frozen=True)
class Score:
    """A mean over rows, with its 95% interval."""

    mean: float
    low: float
    high: float
    coverage: str = ""  # Such as "2 of 20 rows", unless it is over all of them.

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})"

    @property
    def value(self) -> str:
        return f"{self.mean:.{self._digits}f}"

    @property
    def interval(self) -> str:
        bounds = f"{self.low:.{self._digits}f} to {self.high:.{self._digits}f}"
        return f"{bounds}, {self.coverage}" if self.coverage else bounds

    @property
    def _digits(self) -> int:
        return 1 if abs(self.mean) >= 10 else 2 if self.high - self.low > 0.03 or self.low == self.high else 3


def score_of(values: list[float], weights: list[float] | None = None) -> Score:
    """Wilson's interval for a share of right answers, and the normal one for anything else."""
    count, mean = len(values), statistics.fmean(values, weights)
    if set(values) <= {0, 1} and weights is None:
        centre = (mean + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
        reach = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
        return Score(mean, max(0.0, centre - reach), min(1.0, centre + reach))
    weights = weights or [1.0] * count
    total = sum(weights)
    shares = [weight / total for weight in weights]
    variance = sum((share * (value - mean)) ** 2 for share, value in zip(shares, values, strict=True))
    reach = _Z * math.sqrt(variance * count / max(1, count - 1))
    return Score(mean, mean - reach if min(values) < 0 else max(0.0, mean - reach), mean + reach)


def difference(pairs: list[tuple[float, float]]) -> Score:
    """The first of each pair minus the second. For right or wrong, the interval is Agresti and Min's."""
    values = [ours - theirs for ours, theirs in pairs]
    mean, count = statistics.fmean(values), len(values)
    if {value for pair in pairs for value in pair} <= {0, 1}:  # Half a row is added to each of the four outcomes.
        wins, losses, count = values.count(1) + 0.5, values.count(-1) + 0.5, count + 2
        centre, reach = (wins - losses) / count, _Z * math.sqrt(wins + losses - (wins - losses) ** 2 / count) / count
        return Score(mean, max(-1.0, min(mean, centre - reach)), min(1.0, max(mean, centre + reach)))
    reach = _Z * statistics.stdev(values) / math.sqrt(count) if count > 1 else math.inf
    return Score(mean, mean - reach, mean + reach)
