"""Calls a run's reward functions on the student's samples."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..rollouts.rewarded import Rewards
from ..rollouts.tools import ToolUse
from ..types import Log, Row
from .metrics import Metric, sample_of

# What GRPO gives its reward functions, beside what a metric gets.
EXTRAS = ("trainer_state", "log_metric", "log_extra")


@dataclass
class RewardFunctions:
    functions: Sequence[Metric]
    tokenizer: PreTrainedTokenizerBase
    question_of: Callable[[Row], str]
    answer_of: Callable[[Mapping[str, Any]], str | None]
    tools: ToolUse | None
    log: Log
    trainer_state: Callable[[], object] = field(default=lambda: None)

    def __call__(self, rows: Sequence[Row]) -> Rewards:
        samples = [sample_of(row, self.question_of(row), self.answer_of(row.columns), self.tokenizer) for row in rows]
        extras = dict(zip(EXTRAS, (self.trainer_state(), self._log_metric, self._log_extra), strict=True))
        if self.tools is not None and self.tools.toolbox.factories:
            extras["environments"] = self.tools.environments
        return {function.name: function.scores(samples, extras) for function in self.functions}

    def _log_metric(self, name: str, value: float) -> None:
        self.log(name, float(value), 1)

    def _log_extra(self, column: str, values: Sequence[object]) -> None:
        """GRPO adds the column to its table of completions."""
        numbers = [value for value in values if isinstance(value, int | float)]
        if numbers:
            self.log(column, float(sum(numbers)), len(numbers))
        elif values:
            warnings.warn(f"`log_extra` logs the mean of numbers, so the text of `{column}` is not kept.", stacklevel=1)
