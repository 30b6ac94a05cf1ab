"""The options for how the student samples, and for rewards, reuse and tools."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from ..own_code import named
from .option_checks import check_choice, check_range, option

Options = TypeVar("Options", bound="OwnCodeOptions")


@dataclass(kw_only=True)
class FilterOptions:
    top_p: float = option(1.0, "Sample only from the likeliest tokens that have this much probability together.")
    top_k: int = option(0, "Sample only from so many tokens. 0 is all.")
    min_p: float | None = option(None, "Sample only tokens that have this share of the likeliest one's probability.")
    repetition_penalty: float = option(1.0, "Above 1, a token of the prompt or of the sample so far is less likely.")

    def _check_filters(self) -> None:
        check_range(self, "top_p", 1e-9, 1)
        check_range(self, "top_k", 0)
        check_range(self, "min_p", 0, 1)
        check_range(self, "repetition_penalty", 1e-9)


@dataclass(kw_only=True)
class RewardOptions:
    """With reuse, since both weigh the student's own tokens."""

    num_generations: int = option(1, "Samples of each prompt. They count as rows, so a step has fewer prompts.")
    num_iterations: int = option(1, "Updates on each rollout. Each counts as a step. Above 1, dropout is off.")
    distillation_is_clip: float | None = option(2.0, "For `sampled_token`: the most that an importance weight can be.")
    reward_funcs: list[str] | None = option(None, "Rewards for the student's samples, given like `eval_metrics`.")
    reward_weights: list[float] | None = option(None, "One for each reward function. Left out, each is 1.")
    policy_weight: float = option(1.0, "Weight of the policy term, which learns from the rewards.")
    scale_rewards: str = option(
        "group", "What divides an advantage: the spread of its `group`, the `batch`, or `none`."
    )
    epsilon: float = option(0.2, "The policy term clips a token's probability ratio to 1 plus or minus this.")
    epsilon_high: float | None = option(None, "Another limit for above 1.")

    def _check_rewards(self) -> None:
        for name in ("num_generations", "num_iterations", "distillation_is_clip"):
            check_range(self, name, 1)
        for name in ("policy_weight", "epsilon", "epsilon_high"):
            check_range(self, name, 0)
        if isinstance(self.scale_rewards, bool):
            self.scale_rewards = "group" if self.scale_rewards else "none"
        check_choice(self, "scale_rewards", ("group", "batch", "none"))
        self.reward_funcs = named(self.reward_funcs, "reward") if self.reward_funcs else None
        if any(isinstance(getattr(each, "function", None), nn.Module) for each in self.reward_funcs or ()):
            raise ValueError("`reward_funcs` takes no reward model. Give a function that calls the model.")


@dataclass(kw_only=True)
class ToolOptions:
    DICT_OPTIONS = ["chat_template_kwargs", "environment_factory"]

    chat_template_kwargs: dict[str, Any] | str | None = option(None, "For every row that does not set them itself.")
    tools: list[str] | None = option(None, "Functions that the student may call, or `module:function` for each.")
    environment_factory: dict[str, str] | str | None = option(
        None, "Makes an object whose methods are tools. Or {name: factory}, of which a row's `environment` names one."
    )
    max_tool_calling_iterations: int | None = option(
        None, "The most rounds of calls. Left out, only length bounds them."
    )

    def _check_tools(self) -> None:
        check_range(self, "max_tool_calling_iterations", 0)
        if isinstance(self.chat_template_kwargs, str):
            raise ValueError('`chat_template_kwargs` must be a mapping, such as {"enable_thinking": false}.')
        self.tools = named(self.tools, "tool") if self.tools else None
        if isinstance(factory := self.environment_factory, Mapping):
            self.environment_factory = {str(name): named(each, "environment")[0] for name, each in factory.items()}
        elif factory:
            self.environment_factory = named(factory, "environment")[0]


@dataclass(kw_only=True)
class OwnCodeOptions(ToolOptions, RewardOptions):
    """Those that hold a user's own functions."""

    def check_own_code(self) -> None:
        self._check_rewards()
        self._check_tools()


def with_trainers_own(args: Options, **given: object) -> Options:
    """TRL's trainers take these as arguments, and a recipe needs them in the config. The caller's is left as it is."""
    given = {name: value for name, value in given.items() if value}
    if both := [name for name in given if getattr(args, name)]:
        raise ValueError(f"`{both[0]}` is given to both the trainer and its config. Leave one of them out.")
    args = copy.copy(args) if given else args
    vars(args).update(given)
    args.check_own_code()
    return args
