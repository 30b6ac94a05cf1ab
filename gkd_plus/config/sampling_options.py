"""The options of the trainers that sample."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from ..core.own_code import named
from .declaring import option
from .safe_config import SafeConfig

Config = TypeVar("Config", bound=SafeConfig)
EVAL_METRICS = (
    "Task metrics for the student's samples: `answer_match`, `token_f1`, `exact_match`, `label_match`, `rouge1`, "
    "`rouge2`, `rougeL`, `bleu`, `chrf`, `json_match`, `valid_json`, `acceptance_rate`, or your own function as "
    "`module:function`, `file.py:function` or a callable."
)
EVAL_GROUP_BY = "A column by whose values each of the `eval_metrics` is also given."


@dataclass(kw_only=True)
class TeacherPromptOptions:
    """What the teacher alone sees"""

    teacher_system_prompt: str | None = option(
        None, "A system prompt for the teacher. It goes before a row's own.", on_resume="refuse"
    )
    use_privileged_context: bool = option(
        False, "Show the teacher a column that the student does not see.", on_resume="refuse"
    )
    privileged_context_column: str = option("privileged_context", "That column.", on_resume="refuse")
    teacher_prompt_template: str | None = option(
        None,
        "The teacher's version of the last user turn, made from `{prompt}` and `{privileged_context}`. Left out, the "
        "context follows the prompt after a blank line.",
        on_resume="refuse",
    )
    align_tokenizers: bool = option(False, "Allow a teacher with another tokenizer. It keeps its own chat template.")
    teacher_max_length: int | None = option(
        None, "The most tokens in a row with the teacher's own prompt or tokenizer. Default: all that it has room for."
    )


@dataclass(kw_only=True)
class RewardOptions:
    """Rewards and reuse"""

    num_generations: int = option(
        1, "Samples of each prompt. They count as rows, so a step has fewer prompts.", 1, on_resume="refuse"
    )
    num_iterations: int = option(
        1, "Updates on each rollout. Each counts as a step. Above 1, dropout is off.", 1, on_resume="refuse"
    )
    distillation_is_clip: float | None = option(
        2.0, "For `sampled_token`: the most that an importance weight can be.", 1
    )
    reward_funcs: list[str] | None = option(None, "Rewards for the student's samples, given like `eval_metrics`.")
    reward_weights: list[float] | None = option(None, "One for each reward function. Left out, each is 1.")
    reward_threshold: float | None = option(
        None,
        "Fine-tune on each sample whose reward is at least this. Left out, a prompt's samples compete, as in GRPO.",
        -math.inf,
    )
    policy_weight: float = option(1.0, "Weight of the policy term, which learns from the rewards.", 0)
    scale_rewards: str = option(
        "group",
        "What divides an advantage: the spread of its `group`, the `batch`, or `none`.",
        choices=("group", "batch", "none"),
    )
    epsilon: float = option(0.2, "The policy term clips a token's probability ratio to 1 plus or minus this.", 0)
    epsilon_high: float | None = option(None, "Another limit for above 1.", 0)

    def _check(self) -> None:
        if isinstance(self.scale_rewards, bool):
            self.scale_rewards = "group" if self.scale_rewards else "none"
        self.reward_funcs = named(self.reward_funcs, "reward") if self.reward_funcs else None
        if any(isinstance(getattr(each, "function", None), nn.Module) for each in self.reward_funcs or ()):
            raise ValueError("`reward_funcs` takes no reward model. Give a function that calls the model.")


@dataclass(kw_only=True)
class ToolOptions:
    """Tools"""

    chat_template_kwargs: dict[str, Any] | str | None = option(None, "For every row that does not set them itself.")
    tools: list[str] | None = option(None, "Functions that the student may call, or `module:function` for each.")
    environment_factory: dict[str, str] | str | None = option(
        None, "Makes an object whose methods are tools. Or {name: factory}, of which a row's `environment` names one."
    )
    max_tool_calling_iterations: int | None = option(
        None, "The most rounds of calls. Left out, only length bounds them.", 0
    )

    def _check(self) -> None:
        if isinstance(self.chat_template_kwargs, str):
            raise ValueError('`chat_template_kwargs` must be a mapping, such as {"enable_thinking": false}.')
        self.tools = named(self.tools, "tool") if self.tools else None
        if isinstance(factory := self.environment_factory, Mapping):
            self.environment_factory = {str(name): named(each, "environment")[0] for name, each in factory.items()}
        elif factory:
            self.environment_factory = named(factory, "environment")[0]


@dataclass(kw_only=True)
class GenerationOptions(ToolOptions, RewardOptions, TeacherPromptOptions):
    """Sampling"""

    lmbda: float = option(0.5, "The share of micro-batches that train on the student's own samples.", 0, 1)
    seq_kd: bool = option(False, "The other micro-batches train on the teacher's samples, not the data set's answers.")
    cold_start: float = option(
        0.0,
        "The share of the steps that come first and only fine-tune: on the data set's answers, or with `seq_kd` on the "
        "teacher's samples.",
        0,
        0.99,
    )
    temperature: float = option(0.9, "Sampling temperature. It does not enter the loss. 0 is greedy.", 0)
    top_p: float = option(
        1.0, "Sample only from the likeliest tokens that have this much probability together.", 1e-9, 1
    )
    top_k: int = option(0, "Sample only from so many tokens. 0 is all.", 0)
    min_p: float | None = option(
        None, "Sample only tokens that have this share of the likeliest one's probability.", 0, 1
    )
    repetition_penalty: float = option(1.0, "Above 1, a token of the prompt or the sample so far is less likely.", 1e-9)
    max_new_tokens: int = option(128, "The most tokens in a sampled completion.", 1)
    disable_dropout: bool = option(True, "Turn the student's dropout off.")
    max_prompt_length: int | None = option(
        None, "Cut a prompt to so many tokens. Default: what any `max_length` leaves.", 1
    )
    generation_batch_size: int = option(64, "The most rows that a rank samples at once.", 1)
    fixed_shape_decoding: bool | None = option(
        None,
        "Decode with fixed shapes, which CUDA replays as a graph. Default: on under CUDA, and off elsewhere.",
        choices=(None, True, False),
    )
    ds3_gather_for_generation: bool = option(
        True, "Gather a ZeRO-3 or FSDP student once a step to sample. False is slower.", on_resume="ignore"
    )
    eval_generate: bool = option(
        False, "Evaluation also measures the student's own samples. `eval_metrics` turns it on."
    )
    eval_metrics: list[str] | None = option(None, EVAL_METRICS, on_resume="ignore")
    eval_group_by: str | None = option(None, EVAL_GROUP_BY, on_resume="ignore")
    eval_temperature: float = option(0.0, "Sampling temperature in evaluation. 0 is greedy.", 0)

    def own_generation_settings(self) -> dict[str, Any]:
        """For the `GenerationConfig`, beside what these options set."""
        return {}

    def _check(self) -> None:
        if self.eval_metrics:
            self.eval_metrics, self.eval_generate = named(self.eval_metrics, "metric"), True


def refusals_of_settings(given: dict[str, Any] | str | None) -> dict[str, object]:
    reshaping = {"num_return_sequences", "return_dict_in_generate", "n"}.intersection(given or ())
    return {
        "`generation_kwargs` must be a mapping.": isinstance(given, str),
        "`generation_kwargs` cannot ask for several samples or other outputs. Use `num_generations`.": reshaping,
    }


def _of_vllm(default: object, text: str) -> Any:
    return option(default, text, on_resume="ignore")


@dataclass(kw_only=True)
class VllmOptions:
    """vLLM"""

    use_vllm: bool = _of_vllm(False, "Sample from the student with vLLM. Needs the `vllm` extra.")
    vllm_mode: str = _of_vllm("colocate", "`colocate` in the training processes, or `server` for `trl vllm-serve`.")
    vllm_model_impl: str = _of_vllm("vllm", "`vllm` or `transformers`.")
    vllm_enable_sleep_mode: bool = _of_vllm(False, "Free a colocated engine's memory between steps.")
    vllm_structured_outputs_regex: str | None = _of_vllm(None, "Constrain samples to this pattern.")
    vllm_server_base_url: str | None = _of_vllm(None, "The server's address. It overrides host and port.")
    vllm_server_host: str = _of_vllm("0.0.0.0", "The server's host.")
    vllm_server_port: int = _of_vllm(8000, "The server's port.")
    vllm_server_timeout: float = _of_vllm(240.0, "Seconds to wait for the server.")
    vllm_group_port: int = _of_vllm(51216, "The port for weight updates.")
    vllm_gpu_memory_utilization: float = _of_vllm(0.3, "A colocated engine's share of GPU memory.")
    vllm_max_model_length: int | None = _of_vllm(None, "A colocated engine's context length.")
    vllm_tensor_parallel_size: int = _of_vllm(1, "A colocated engine's number of GPUs.")


def with_trainers_own(args: Config, **given: object) -> Config:
    """TRL's trainers take these as arguments, and a recipe needs them in the config. The caller's is left as it is."""
    given = {name: value for name, value in given.items() if value}
    if both := [name for name in given if getattr(args, name)]:
        raise ValueError(f"`{both[0]}` is given to both the trainer and its config. Leave one of them out.")
    args = copy.copy(args) if given else args
    args.__dict__.update(given)
    args.check_options()
    return args
