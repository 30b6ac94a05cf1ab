"""Calls a run's reward functions on the student's samples."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..config.plan import Plan
from ..metrics.functions import sample_of
from ..types import Log, Row
from .tools import ToolUse

# What GRPO gives its reward functions, beside what a metric gets.
EXTRAS = ("trainer_state", "log_metric", "log_extra")
Rewards = Mapping[str, Sequence[float | None]]  # By function, and then by row. None where one does not apply.


@dataclass
class RewardFunctions:
    plan: Plan
    tools: ToolUse | None
    log: Log
    trainer_state: Callable[[], object]

    def __call__(self, rows: Sequence[Row]) -> Rewards:
        plan = self.plan
        answers = (plan.answer_of(Row([], [], columns=row.columns)) for row in rows)  # The rows' own, not the samples.
        samples = [
            sample_of(row, plan.question_of(row), answer, plan.student.tokenizer)
            for row, answer in zip(rows, answers, strict=True)
        ]
        extras = dict(zip(EXTRAS, (self.trainer_state(), self._log_metric, self._log_extra), strict=True))
        if self.tools is not None and self.tools.toolbox.factories:
            extras["environments"] = self.tools.environments
        return {function.name: function.scores(samples, extras) for function in plan.rewards}

    def _log_metric(self, name: str, value: float) -> None:
        self.log(name, float(value), 1)

    def _log_extra(self, column: str, values: Sequence[object]) -> None:
        """GRPO adds the column to its table of completions."""
        numbers = [value for value in values if isinstance(value, int | float)]
        if numbers:
            self.log(column, float(sum(numbers)), len(numbers))
        elif values:
            warnings.warn(f"`log_extra` logs the mean of numbers, so the text of `{column}` is not kept.", stacklevel=1)
