"""Gives each of the student's samples an advantage: how much the policy term makes it likelier, by its reward."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from ..config.plan import Plan
from ..config.specs import Loaded, RolloutSpec
from ..core.distributed import together
from ..types import ADVANTAGES, Log, Rollout, Row
from .order import in_order, real_rows, with_rows
from .reward_functions import RewardFunctions, Rewards
from .sampled import SampledRollout

_LEAST_SPREAD = 1e-4


@dataclass
class RewardedRollout:
    inner: Rollout
    rewards: Callable[[Sequence[Row]], Rewards]
    weights: Mapping[str, float]
    advantages: Callable[[list[float | None]], list[float]]  # From the rewards of a step's rows on all ranks, in order.
    log: Log

    def rows(self, batches: Sequence[list[Row]], step: int) -> list[list[Row]]:
        batches = self.inner.rows(batches, step)
        rows = real_rows(batches)
        own = [row for row in rows if row.source == "student"]
        with together():
            totals = iter(self._totals(own))
        everyones, places = in_order(batches, [next(totals) if row.source == "student" else None for row in rows])
        advantages = self.advantages(everyones)
        for index, (row, place) in enumerate(zip(rows, places, strict=True)):
            if row.source == "student":
                rows[index] = row.with_per_token(ADVANTAGES, [advantages[place]] * len(row.supervised))
        return with_rows(batches, rows)

    def _totals(self, rows: list[Row]) -> list[float | None]:
        """None for a row to which no function applies."""
        rewards = self.rewards(rows) if rows else dict.fromkeys(self.weights, ())
        for name, values in rewards.items():
            self.log(f"rewards/{name}/mean", sum(_given(values)), len(_given(values)))
        weighted = [[None if x is None else x * self.weights[name] for x in values] for name, values in rewards.items()]
        totals = [sum(_given(each)) if _given(each) else None for each in zip(*weighted, strict=True)]
        self.log("reward", sum(_given(totals)), len(_given(totals)))
        self.log("share/without_reward", totals.count(None), len(totals))
        return totals


@dataclass
class AtLeast:
    """A sample that earns the `threshold` is fine-tuned on, and any other is left to the teacher."""

    threshold: float
    log: Log

    def __call__(self, rewards: list[float | None]) -> list[float]:
        advantages = [float(reward is not None and reward >= self.threshold) for reward in rewards]
        self.log("share/rewarded", sum(advantages), len(_given(rewards)))
        return advantages


@dataclass
class WithinGroups:
    """As in GRPO, a reward counts against its prompt's others, which are `group` rows that follow each other."""

    group: int
    scale: str  # `group`, `batch` or `none`: whose standard deviation divides an advantage.
    log: Log

    def __call__(self, rewards: list[float | None]) -> list[float]:
        advantages, of_batch = [], _spread(_given(rewards))
        for start in range(0, len(rewards), self.group):
            group = rewards[start : start + self.group]
            given = _given(group)
            of_group = _spread(given)
            if given:
                self.log("reward_std", of_group, 1)
                self.log("frac_reward_zero_std", not of_group, 1)
            spread = (of_group if self.scale == "group" else of_batch) + _LEAST_SPREAD
            divisor = 1.0 if self.scale == "none" else spread
            advantages += [0.0 if x is None else (x - statistics.fmean(given)) / divisor for x in group]
        return advantages


def _given(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _spread(values: list[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0


@dataclass(frozen=True, eq=False)
class RewardedSpec(RolloutSpec):
    weights: list[float]

    TITLE = "Rewards"
    REFUSALS = {
        "A reward counts against those of its prompt's other samples. Set `num_generations` to 2 or more, such as 8, "
        "or a `reward_threshold`. To only measure the student, use `eval_metrics`.": lambda spec, plan: (
            plan.options.num_generations < 2 and plan.options.reward_threshold is None
        ),
        "`reward_weights` must have one number for each of the `reward_funcs`.": lambda spec, plan: (
            len(spec.weights) != len(plan.rewards)
        ),
    }

    @classmethod
    def read(cls, plan: Plan) -> Iterator[Self]:
        if plan.rewards:
            yield cls(plan.options.reward_weights or [1.0] * len(plan.rewards))

    def build(self, inner: Rollout, plan: Plan, loaded: Loaded) -> RewardedRollout:
        rewards = RewardFunctions(plan, loaded.all_of(SampledRollout)[0].tools, loaded.log, loaded.trainer_state)
        weights = {function.name: weight for function, weight in zip(plan.rewards, self.weights, strict=True)}
        options, log = plan.options, loaded.log
        if options.reward_threshold is not None:
            return RewardedRollout(inner, rewards, weights, AtLeast(options.reward_threshold, log), log)
        within_groups = WithinGroups(options.num_generations, options.scale_rewards, log)
        return RewardedRollout(inner, rewards, weights, within_groups, log)
