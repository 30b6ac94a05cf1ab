"""Calls a run's reward functions on the student's samples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..rollouts.rewarded import Rewards
from ..rollouts.tools import ToolUse
from ..types import Log, Row
from .metrics import Metric, sample_of

# What GRPO gives its reward functions, beside what a metric gets.
EXTRAS = ("trainer_state", "log_metric")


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
        extras = {"trainer_state": self.trainer_state(), "log_metric": lambda name, x: self.log(name, float(x), 1)}
        if self.tools is not None and self.tools.toolbox.factories:
            extras["environments"] = self.tools.environments
        return {function.name: function.scores(samples, extras) for function in self.functions}
