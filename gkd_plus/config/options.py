"""The options for the loss, the teacher and the rows. Each class has a `_check` for what one option cannot say."""

import json
import warnings
from dataclasses import dataclass, fields
from typing import Any, cast

from ..data.formats import COLUMNS, FIXED_TEXTS
from ..losses.divergences import FORMULAS, Divergence
from ..losses.features import HIDDEN_LOSSES
from ..quantization.grids import GRIDS
from ..vision.reading import ImageReader
from .declaring import option
from .safe_config import SafeConfig

_USUAL_K = 20  # The most that vLLM gives unless it is started with `--max-logprobs`.
# `padding_free`'s default. It equals TRL's default of False, but can be told from a False that the user has given.
AUTOMATIC = 0
PADDING_FREE = (
    "False always pads the rows. Left out, they lie end to end if the model passes a probe. True also tries that for "
    "a model whose attention cannot be replaced, where it can be slow."
)
MAX_LENGTH = "Cut a row to so many tokens. Default: nothing is cut, and a row that the models cannot take is left out."
DIVERGENCE = f"{', '.join(f'`{name}`' for name in FORMULAS)}, or your own as `file.py:Class`."
_KEYS = [*COLUMNS, *FIXED_TEXTS]


def checked_columns(columns: dict[str, str] | str | None, known: list[str] = _KEYS) -> dict[str, str] | None:
    if columns is not None and not (
        isinstance(columns, dict) and all(key in known and isinstance(value, str) for key, value in columns.items())
    ):
        raise ValueError(
            f"`dataset_columns` is {columns}. Its keys must be out of {known}, and each value one of your columns or a "
            'template in quotes, such as "{context} {question}".'
        )
    return cast(dict[str, str] | None, columns)


def listed(given: Any, name: str) -> Any:
    """A flag gives a list as JSON."""
    try:
        return json.loads(given) if isinstance(given, str) and given.lstrip().startswith(("[", "{")) else given or None
    except ValueError as error:
        raise ValueError(f"`{name}` is not valid JSON ({error}). Put its keys and texts in double quotes.") from None


@dataclass(kw_only=True)
class DivergenceOptions:
    """The divergence"""

    divergence: str = option("jsd", DIVERGENCE)
    beta: float = option(0.5, "For `jsd`: the teacher's weight in the mixture. 0 is forward KL and 1 reverse KL.")
    skew_alpha: float = option(0.1, "For the skew KLs: how much of the first distribution is mixed into the second.")
    distill_temperature: float = option(1.0, "Softens both sides of the divergence and scales it by its square.")
    distill_weight: float = option(1.0, "Weight of the divergence from the teacher.", 0)

    def divergence_spec(self) -> Divergence:
        return Divergence(self.divergence, self.beta, self.skew_alpha, self.distill_temperature)

    def divergence_kwargs(self) -> dict[str, Any]:
        """For `divergence_loss`."""
        return {field.name: getattr(self, field.name) for field in fields(DivergenceOptions)}

    def _check(self) -> None:
        if self.divergence_spec().kind == "jsd" and (share := min(self.beta, 1 - self.beta)) < 0.05:
            warnings.warn(
                f"With beta={self.beta} the loss and its gradient are about {1 / share:.0f} times smaller than with "
                f"beta={round(self.beta)}, where `jsd` becomes a plain KL. Use that, or raise `distill_weight`.",
                stacklevel=4,
            )


@dataclass(kw_only=True)
class TeacherNameOptions:
    """The teacher"""

    teacher_model_name_or_path: dict[str, str] | str | None = option(
        None, "The teacher, if the trainer is not given one. Or {teacher id: teacher}.", on_resume="ignore"
    )
    teacher_model_init_kwargs: dict[str, Any] | str | None = option(
        None, "For the teacher's `from_pretrained`: its `dtype`, `revision` and so on.", on_resume="ignore"
    )
    teachers: list[dict[str, Any]] | str | None = option(
        None, "A list of teachers, each with [settings of its own](teachers.md#a-list-of-teachers).", on_resume="ignore"
    )

    def _check(self) -> None:
        self.teachers = listed(self.teachers, "teachers")


@dataclass(kw_only=True)
class TeacherKindOptions:
    """Where the teacher runs, and how much of it is used"""

    teacher_sharding: str = option(
        "auto", "`shard`, `replicate`, or `auto`, which shards when the student is sharded.", on_resume="ignore"
    )
    teacher_offload: bool = option(
        False, "Keep the teacher's weights in host memory, and fetch them layer by layer.", on_resume="ignore"
    )
    teacher_tokens_at_once: int = option(
        16384,
        "The teacher may score several micro-batches in one call, of up to so many tokens.",
        0,
        on_resume="ignore",
    )
    teacher_cache_dir: str | None = option(
        None, "Read the teacher from what `gkd-plus cache` stored.", on_resume="ignore"
    )
    teacher_model_server_url: dict[str, str] | str | None = option(
        None, "The vLLM or SGLang server that runs the teacher, or {teacher id: address}.", on_resume="ignore"
    )
    teacher_server_timeout: float = option(
        300.0, "For how many seconds a request to it is waited for and tried again.", 0.1, on_resume="ignore"
    )
    distillation_mode: str | None = option(
        None,
        "`full_logits`, `topk_logits` or `sampled_token`. Left out, the loss uses all that the teacher gives.",
        choices=(None, "full_logits", "topk_logits", "sampled_token"),
    )
    loss_top_k: int | None = option(
        None, "For `topk_logits`, or a server that gives log-probabilities: how many tokens. Left out, it is 20.", 0
    )
    loss_add_tail: bool = option(True, "The tokens outside the top k share one bucket. False renormalises over the k.")
    teacher_model_kind: dict[str, str] | str | None = option(
        None,
        "The student as its own teacher: its `base`, its `live` weights or their `ema`. Or {teacher id: kind}.",
        on_resume="refuse",
    )
    teacher_update_rate: float = option(0.05, "For `ema`: the student's share in each update of the average.", 0, 1)
    teacher_sync_steps: int = option(1, "For `ema`: the number of steps between those updates.", 1)

    @property
    def teachers_k(self) -> int:
        """How many of a teacher's likeliest tokens count, where not all do. 0 stands for the sampled token alone."""
        return 0 if self.distillation_mode == "sampled_token" else self.loss_top_k or _USUAL_K

    def _check(self) -> None:
        if self.loss_top_k == 1 and not self.loss_add_tail:
            raise ValueError("Over one token with no tail, both models always agree. Raise `loss_top_k`.")


@dataclass(kw_only=True)
class HiddenOptions:
    """Hidden states"""

    hidden_weight: float = option(0.0, "Weight of the hidden-state loss.", 0)
    hidden_loss: str = option("mse", "`mse` or `cosine`.", choices=HIDDEN_LOSSES)
    hidden_normalize: bool = option(False, "Give each token's state zero mean and unit variance first.")
    hidden_layer_map: dict[str, int] | str | None = option(
        None, "{student layer: teacher layer}, from 0. Default: what `shrink_model` recorded, else evenly spaced."
    )

    def _check(self) -> None:
        if isinstance(self.hidden_layer_map, dict):  # Trackers and `to_dict` need text keys.
            self.hidden_layer_map = {str(key): value for key, value in self.hidden_layer_map.items()}


@dataclass(kw_only=True)
class EncoderOptions:
    """Classifiers and embedding models"""

    max_length: int | None = option(None, "The most tokens in a text. Default: each model's own limit.", 2)
    dataset_columns: dict[str, str] | str | None = option(
        None, "{standard column: your column or a {template}}.", on_resume="ignore"
    )
    model_init_kwargs: dict[str, Any] | str | None = option(
        None, "Passed to the student's `from_pretrained`.", on_resume="ignore"
    )
    trust_remote_code: bool = option(False, "Allow models that bring their own code.", on_resume="ignore")


@dataclass(kw_only=True)
class VisionOptions:
    """Images"""

    processor_kwargs: dict[str, Any] | str | None = option(
        None, "Settings of the student's image processor, such as how large it makes an image."
    )
    teacher_processor_kwargs: dict[str, Any] | str | None = option(None, "The same for a teacher's.")
    max_image_pixels: int = option(50_000_000, "A larger image is refused before it is decoded.", 1, on_resume="ignore")
    fetch_image_urls: bool = option(False, "Download the images that rows give as URLs.", on_resume="ignore")
    lora_vision_tower: bool = option(False, "In a run with images, let the adapter reach the vision tower too.")

    def image_reader(self) -> ImageReader:
        return ImageReader(self.max_image_pixels, self.fetch_image_urls)

    def _check(self) -> None:
        if isinstance(self.processor_kwargs, str):
            raise ValueError('`processor_kwargs` must be a mapping, such as {"do_image_splitting": false}.')


@dataclass(kw_only=True)
class TokenOptions(VisionOptions, HiddenOptions, TeacherKindOptions, TeacherNameOptions, DivergenceOptions):
    """Language models"""

    ce_weight: float = option(0.0, "Weight of cross-entropy. It never applies to the student's own samples.", 0)
    terms: list[Any] | str | None = option(
        None, "Further [terms of the loss](extending.md#a-term), each as `file.py:Class`.", on_resume="ignore"
    )
    rollout: dict[str, Any] | str | None = option(
        None, "Your own [source of answers](extending.md#a-rollout), as `file.py:Class`.", on_resume="ignore"
    )
    micro_batch_tokens: int | str | None = option(
        None,
        "Regroup a step's rows into micro-batches of up to so many tokens. `auto` finds the number from the free "
        "memory. Default: micro-batches of `per_device_train_batch_size` rows.",
    )
    sequence_parallel_size: int = option(
        1, "[Split each row](distributed.md#long-rows) over so many ranks.", on_resume="ignore"
    )
    dataset_columns: dict[str, str] | str | None = option(
        None,
        "{standard column: your column or a {template}}, and any [fixed text](data.md#other-column-names).",
        on_resume="ignore",
    )
    quantization_aware: str | None = option(
        None,
        "Train through the rounding of [the export](export.md#training-for-the-export): `q4_0`, `int4` or `int8`.",
        choices=(None, *GRIDS),
    )
    save_merged_model: bool | None = option(
        None,
        "With LoRA, `save_model` also writes the merged model to `merged/`. Default: if it has a new stop token, "
        "or with `quantization_aware`.",
        on_resume="ignore",
    )

    def _check(self) -> None:
        checked_columns(self.dataset_columns)
        self.quantization_aware = str(self.quantization_aware or "").lower().removeprefix("none") or None
        self.terms, given = listed(self.terms, "terms"), str(self.micro_batch_tokens)
        if type(self.sequence_parallel_size) is not int or self.sequence_parallel_size < 1:
            raise ValueError(f"`sequence_parallel_size` is {self.sequence_parallel_size!r}, and must be 1 or more.")
        if given.lower() == "none":  # A flag then unsets what a recipe has.
            self.micro_batch_tokens = None
        elif given.isdecimal() and int(given):
            self.micro_batch_tokens = int(given)
        elif given != "auto":
            raise ValueError(
                f"`micro_batch_tokens` is {given!r}, and must be `auto`, or a whole number above 0, or `none`."
            )


class TokenArguments(TokenOptions, SafeConfig):
    """For annotations only: what the configs of the language-model trainers have in common."""
