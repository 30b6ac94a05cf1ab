"""The options that gkd_plus adds to its trainers' configs, each spelled once."""

import warnings
from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import Any, TypeVar, cast

from transformers import TrainingArguments

from ..data.formats import COLUMNS
from ..distributed import note
from ..hints import gold_hint
from ..losses.divergences import Divergence
from ..losses.features import HIDDEN_LOSSES
from ..own_code import named
from .option_checks import check_choice, check_range, option
from .rollout_options import FilterOptions, OwnCodeOptions, RewardOptions
from .safe_config import SafeConfig, lower_is_better
from .teacher_options import TeacherKindOptions, TeacherPromptOptions
from .vision_options import VisionOptions

T = TypeVar("T", bound=SafeConfig)


# `padding_free`'s default. It equals TRL's default of False, but can be told from a False that the user has given.
AUTOMATIC = 0
PADDING_FREE = (
    "True lays rows end to end wherever the model allows it, and false always pads them. Left out, they go end to end "
    "where that costs attention nothing."
)


MAX_LENGTH = "Cut a row to so many tokens. Default: nothing is cut, and a row that the models cannot take is left out."
EVAL_METRICS = (
    "Task metrics for the student's samples: `answer_match`, `token_f1`, `exact_match`, `rouge1`, `rouge2`, `rougeL`, "
    "`valid_json`, or your own function as `module:function`, `file.py:function` or a callable."
)


def upgraded(args: TrainingArguments | None, config: type[T], strict: bool = False) -> T:
    """`args` as a `config`. It may be None, one of the classes that `config` extends, or another trainer's config.

    The options that only that other trainer has are named if they are set. With `strict` they are refused.
    """
    if args is None or isinstance(args, config):
        args = args or config()
        args.ready_for_a_trainer()
        return args
    defaults = {f.name: f.default for f in fields(config)}  # type: ignore[arg-type]
    foreign = _foreign_options(args, set(defaults))
    changed = [name for name, default in foreign.items() if getattr(args, name) != default]
    unused = f"{config.__name__} does not have the options {changed or list(foreign)} of {type(args).__name__}"
    if strict and changed:
        advice = f"Use gkd_plus's {config.__name__}, whose options are listed in docs/options.md."
        raise ValueError(f"{unused}. {advice} {gold_hint(changed)}".strip())
    if changed or (strict and foreign):
        note(f"{unused}, so they have no effect.")
    result = object.__new__(config)  # Its constructor would set up the ranks and DeepSpeed a second time.
    result.__dict__.update({name: value for name, value in defaults.items() if value is not MISSING} | vars(args))
    result.settle_lengths()
    result.ready_for_a_trainer()
    if result.greater_is_better and lower_is_better(result.metric_for_best_model):  # The library's config guessed it.
        note(f"A lower `{result.metric_for_best_model}` is better, so `greater_is_better` is turned off.")
        result.greater_is_better = False
    return result


def _foreign_options(args: TrainingArguments, known: set[str]) -> dict[str, object]:
    """With their defaults. Options that a user's own class adds are for the user's own code."""
    libraries = [
        kind for kind in type(args).__mro__ if kind.__module__.startswith(("trl.", "transformers.", "gkd_plus."))
    ]
    found = {}
    for each in fields(next(kind for kind in libraries if is_dataclass(kind))):
        if each.init and each.name not in known:
            found[each.name] = each.default if each.default_factory is MISSING else each.default_factory()
    return found


def checked_columns(columns: dict[str, str] | str | None, known: list[str] = COLUMNS) -> dict[str, str] | None:
    if columns is not None and not (
        isinstance(columns, dict) and all(key in known and isinstance(value, str) for key, value in columns.items())
    ):
        raise ValueError(
            f"`dataset_columns` is {columns}. Its keys must be out of {known}, and each value one of your columns or a "
            'template in quotes, such as "{context} {question}".'
        )
    return cast(dict[str, str] | None, columns)


@dataclass(kw_only=True)
class DivergenceOptions:
    divergence: str = option("jsd", "`jsd`, `forward_kl`, `reverse_kl`, `skew_kl`, `skew_reverse_kl` or `tvd`.")
    beta: float = option(0.5, "For `jsd`: the teacher's weight in the mixture. 0 is forward KL and 1 reverse KL.")
    skew_alpha: float = option(0.1, "For the skew KLs: how much of the first distribution is mixed into the second.")
    distill_temperature: float = option(1.0, "Softens both sides of the divergence and scales it by its square.")
    distill_weight: float = option(1.0, "Weight of the divergence from the teacher.")

    def divergence_spec(self, beta: float | None = None) -> Divergence:
        return Divergence(
            self.divergence, self.beta if beta is None else beta, self.skew_alpha, self.distill_temperature
        )

    def divergence_kwargs(self) -> dict[str, Any]:
        """For `divergence_loss`."""
        return {field.name: getattr(self, field.name) for field in fields(DivergenceOptions)}

    def _check_divergence(self) -> None:
        check_range(self, "distill_weight", 0)
        if self.divergence_spec().kind == "jsd" and (share := min(self.beta, 1 - self.beta)) < 0.05:
            warnings.warn(
                f"With beta={self.beta} the loss and its gradient are about {1 / share:.0f} times smaller than with "
                f"beta={round(self.beta)}, where `jsd` becomes a plain KL. Use that, or raise `distill_weight`.",
                stacklevel=4,
            )


@dataclass(kw_only=True)
class TeacherNameOptions:
    teacher_model_name_or_path: str | None = option(None, "The teacher, if the trainer is not given one.")
    teacher_model_init_kwargs: dict[str, Any] | str | None = option(
        None, "Passed to the teacher's `from_pretrained`: its `dtype`, `revision`, `quantization_config` and so on."
    )


@dataclass(kw_only=True)
class HiddenOptions:
    hidden_weight: float = option(0.0, "Weight of the hidden-state loss.")
    hidden_loss: str = option("mse", "`mse` or `cosine`.")
    hidden_normalize: bool = option(False, "Give each token's state zero mean and unit variance first.")
    hidden_layer_map: dict[str, int] | str | None = option(
        None, "{student layer: teacher layer}, from 0. Default: what `shrink_model` recorded, else evenly spaced."
    )

    def _check_hidden(self) -> None:
        check_range(self, "hidden_weight", 0)
        check_choice(self, "hidden_loss", HIDDEN_LOSSES)
        if isinstance(self.hidden_layer_map, dict):  # Trackers and `to_dict` need text keys.
            self.hidden_layer_map = {str(key): value for key, value in self.hidden_layer_map.items()}


@dataclass(kw_only=True)
class TokenOptions(VisionOptions, TeacherKindOptions, HiddenOptions, TeacherNameOptions, DivergenceOptions):
    """For every trainer that distils next-token distributions."""

    DICT_FIELDS = ["teacher_model_init_kwargs", "hidden_layer_map", "dataset_columns"]
    DICT_FIELDS += ["teacher_model_name_or_path", "teacher_model_server_url", "teacher_model_kind"]
    DICT_FIELDS += ["processor_kwargs", "teacher_processor_kwargs"]

    teacher_model_name_or_path: dict[str, str] | str | None = option(  # type: ignore[assignment]
        None, "The teacher, or {teacher id: teacher} for several, of which each row's `teacher_id` names one."
    )
    ce_weight: float = option(0.0, "Weight of cross-entropy. It never applies to the student's own samples.")
    teacher_sharding: str = option("auto", "`shard`, `replicate`, or `auto`, which shards when the student is sharded.")
    teacher_offload: bool = option(False, "Keep the teacher's weights in host memory, and fetch them layer by layer.")
    teacher_tokens_at_once: int = option(
        16384, "The teacher may score several micro-batches in one call, of up to so many tokens. With 0 it never does."
    )
    micro_batch_tokens: int | str | None = option(
        None,
        "Regroup a step's rows into micro-batches of up to so many tokens. `auto` finds the number from the free "
        "memory. Default: micro-batches of `per_device_train_batch_size` rows.",
    )
    teacher_cache_dir: str | None = option(None, "Read the teacher from what `gkd-plus cache` stored here.")
    dataset_columns: dict[str, str] | str | None = option(None, "{standard column: your column or a {template}}.")
    save_merged_model: bool | None = option(
        None, "With LoRA, `save_model` also writes the merged model to `merged/`. Default: if it has a new stop token."
    )

    def _check_token_options(self) -> None:
        self._check_divergence()
        self._check_hidden()
        self._check_teacher_kinds()
        self._check_vision()
        check_range(self, "ce_weight", 0)
        check_range(self, "teacher_tokens_at_once", 0)
        self._check_micro_batch_tokens()
        check_choice(self, "teacher_sharding", ("auto", "shard", "replicate"))
        checked_columns(self.dataset_columns)
        if not isinstance(self, RewardOptions):  # Its trainer may yet be given rewards.
            self.refuse_to_learn_nothing()

    def _check_micro_batch_tokens(self) -> None:
        given = self.micro_batch_tokens
        if given == "auto":
            return
        if str(given).lower() == "none":  # A flag then unsets what a recipe has.
            self.micro_batch_tokens = None
            return
        if not str(given).isdecimal() or not int(str(given)):
            raise ValueError(
                f"`micro_batch_tokens` is {given!r}, and must be `auto`, or a whole number above 0, or `none`."
            )
        self.micro_batch_tokens = int(str(given))

    def refuse_to_learn_nothing(self) -> None:
        rewarded = isinstance(self, RewardOptions) and self.reward_funcs and self.policy_weight
        if not (self.distill_weight or self.ce_weight or self.hidden_weight or rewarded):
            raise ValueError("`distill_weight`, `ce_weight` and `hidden_weight` are all 0. Raise at least one.")


@dataclass(kw_only=True)
class GenerationOptions(OwnCodeOptions, FilterOptions, TeacherPromptOptions):
    """For the trainers that generate."""

    lmbda: float = option(0.5, "The share of micro-batches that train on the student's own samples.")
    seq_kd: bool = option(False, "The other micro-batches train on the teacher's samples, not the data set's answers.")
    temperature: float = option(0.9, "Sampling temperature. It does not enter the loss. 0 is greedy.")
    max_new_tokens: int = option(128, "The most tokens in a sampled completion.")
    disable_dropout: bool = option(True, "Turn the student's dropout off.")
    max_prompt_length: int | None = option(
        None, "Cut a prompt to so many tokens. Default: what any `max_length` leaves."
    )
    generation_batch_size: int = option(64, "The most rows that a rank samples at once.")
    fixed_shape_decoding: bool | None = option(
        None, "Decode with fixed shapes, which CUDA replays as a graph. Default: on under CUDA, and off elsewhere."
    )
    ds3_gather_for_generation: bool = option(
        True, "Gather a ZeRO-3 or FSDP student once a step to sample. False keeps it sharded, which is slower."
    )
    eval_generate: bool = option(
        False, "Evaluation also measures the student's own samples. `eval_metrics` turns it on."
    )
    eval_metrics: list[str] | None = option(None, EVAL_METRICS)
    eval_temperature: float = option(0.0, "Sampling temperature in evaluation. 0 is greedy.")

    def own_generation_settings(self) -> dict[str, Any]:
        """For the `GenerationConfig`, beside what these options set."""
        return {}

    def _check_generation_options(self) -> None:
        self._check_teacher_prompt()
        self._check_filters()
        self.check_own_code()
        if self.eval_metrics:
            self.eval_metrics, self.eval_generate = named(self.eval_metrics, "metric"), True
        check_range(self, "lmbda", 0, 1)
        check_choice(self, "fixed_shape_decoding", (None, True, False))
        for name in ("temperature", "eval_temperature"):
            check_range(self, name, 0)
        for name in ("max_new_tokens", "max_prompt_length", "generation_batch_size"):
            check_range(self, name, 1)


@dataclass(kw_only=True)
class VllmOptions:
    """TRL's names and defaults."""

    use_vllm: bool = option(False, "Sample from the student with vLLM. Needs the `vllm` extra.")
    vllm_mode: str = option("colocate", "`colocate` in the training processes, or `server` for `trl vllm-serve`.")
    vllm_model_impl: str = option("vllm", "`vllm` or `transformers`.")
    vllm_enable_sleep_mode: bool = option(False, "Free a colocated engine's memory between steps.")
    vllm_structured_outputs_regex: str | None = option(None, "Constrain samples to this pattern.")
    vllm_server_base_url: str | None = option(None, "The server's address. It overrides host and port.")
    vllm_server_host: str = option("0.0.0.0", "The server's host.")
    vllm_server_port: int = option(8000, "The server's port.")
    vllm_server_timeout: float = option(240.0, "Seconds to wait for the server.")
    vllm_group_port: int = option(51216, "The port for weight updates.")
    vllm_gpu_memory_utilization: float = option(0.3, "A colocated engine's share of GPU memory.")
    vllm_max_model_length: int | None = option(None, "A colocated engine's context length.")
    vllm_tensor_parallel_size: int = option(1, "A colocated engine's number of GPUs.")


class TokenArguments(TokenOptions, SafeConfig):
    """For annotations only: what the configs of the language-model trainers have in common."""
