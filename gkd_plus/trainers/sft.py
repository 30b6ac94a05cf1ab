"""TRL's supervised fine-tuning, with an optional teacher."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

import trl
from peft import PeftModel
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from .._compat import around_trl_init, json_options, shadowed
from ..data.prepare import Rows, check_vocabulary, named_splits
from ..setup.models import adapter_config, export_of, load_student, ready_student
from ..setup.option_checks import option, refuse_unless_default
from ..setup.options import AUTOMATIC, MAX_LENGTH, PADDING_FREE, TokenOptions, upgraded
from ..setup.parts import build_parts
from ..setup.plan import Plan
from ..setup.planning import make_plan
from ..setup.refusals import refuse_to_overwrite_base
from ..setup.safe_config import UNSET, SafeConfig
from ..setup.sft_data import is_left_to_trl, sft_rows, sft_splits
from ..setup.teacher_plan import ModelSource, TeacherSource, listed_teachers
from ..setup.teacher_refusals import refuse_by_options
from ..setup.vision_options import VisionOptions
from .bridge import Bridge


@dataclass
class SFTConfig(TokenOptions, SafeConfig, trl.SFTConfig):
    """TRL's `SFTConfig`, plus the options in `docs/options.md`. The weights apply only with a teacher."""

    _VALID_DICT_FIELDS = json_options(trl.SFTConfig) + TokenOptions.DICT_FIELDS
    FIRST_LENGTHS = {"max_length": 1024}

    max_length: int | None = option(UNSET, f"{MAX_LENGTH} With `packing` it is a block's length.")
    padding_free: bool = option(AUTOMATIC, PADDING_FREE)
    ce_weight: float = option(1.0, "Weight of cross-entropy.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_token_options()


def _refuse_another_loss(args: SFTConfig, has_own_function: object) -> None:
    if args.loss_type != "nll" or has_own_function:
        raise ValueError("With a teacher the loss is set by its weights. Drop `loss_type` and `compute_loss_func`.")


def _refuse_options_of_a_step(args: SFTConfig) -> None:
    refuse_by_options(args, [], seq2seq=False)
    names = *VisionOptions.__annotations__, "micro_batch_tokens"
    refuse_unless_default(args, "a teacher, or a file of rows with images", *names)


def _ready_for_images(args: SFTConfig, has_own_loss: object) -> None:
    """Two processors can agree only on the answers, so these rows are collated as GKD's are."""
    _refuse_another_loss(args, has_own_loss)
    if args.completion_only_loss is False:
        raise ValueError("With images only the answers get a loss. Leave out `completion_only_loss`.")
    args.remove_unused_columns = False
    args.dataset_kwargs = (args.dataset_kwargs or {}) | {"skip_prepare_dataset": True}


class SFTTrainer(Bridge, trl.SFTTrainer):
    """`trl.SFTTrainer`, with its arguments, plus `teacher_model`. Without one it trains with TRL's own step."""

    _plan: Plan | None = None  # None if nothing is ours to encode or to distil.

    def __init__(
        self,
        model: ModelSource,
        args: SFTConfig | None = None,
        data_collator: Callable | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | None = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        *trl_args: Any,
        teacher_model: TeacherSource | None = None,
        **trl_kwargs: Any,
    ) -> None:
        args, data = upgraded(args, SFTConfig), [train_dataset, eval_dataset]
        trl_kwargs |= dict(zip(list(signature(trl.SFTTrainer).parameters)[6:], trl_args, strict=False))
        has_teacher, left_to_trl = bool(listed_teachers(args, teacher_model)), is_left_to_trl(args, train_dataset)
        if has_teacher:
            _refuse_another_loss(args, trl_kwargs.get("compute_loss_func"))
        elif left_to_trl:
            _refuse_options_of_a_step(args)
            super().__init__(model, args, data_collator, *data, processing_class, **trl_kwargs)
            if isinstance(self.model, PeftModel):
                refuse_to_overwrite_base(args.output_dir, self.model.config.name_or_path)
            return
        ours = data if data_collator is None else ()
        plan = self._plan = make_plan(args, model, teacher_model, processing_class, needs_teacher=False, data=ours)
        plan.formatting_func, has_step = trl_kwargs.get("formatting_func"), has_teacher or bool(plan.student.eyes)
        if plan.student.eyes is not None:
            _ready_for_images(args, trl_kwargs.get("compute_loss_func"))
            data_collator, *data = self._encode(plan, *data)
        elif not has_step:
            _refuse_options_of_a_step(args)
        self._given_rows = train_dataset, eval_dataset
        student = load_student(plan, model, trl_kwargs.pop("quantization_config", None))
        trl_kwargs["peft_config"] = adapter_config(plan, student, trl_kwargs.get("peft_config"))
        with (
            around_trl_init(student, args) if has_step else shadowed(args, "model_init_kwargs", None),
            shadowed(plan, "args", copy.copy(args)),
            # Our encoder makes the masks. TRL would refuse a format or a template that it could not make them for.
            shadowed(args, "assistant_only_loss", False),
        ):
            super().__init__(student, args, data_collator, *data, plan.processing_class, **trl_kwargs)
        if has_step:
            self._connect_step(plan)
        else:
            self._export, self._read_from = export_of(plan), [plan.student.name]
            ready_student(plan, self.model)

    def _connect_step(self, plan: Plan) -> None:
        compatibility = plan.compatibility
        for name, dataset in named_splits(self.train_dataset, self.eval_dataset) if not plan.student.eyes else ():
            check_vocabulary(dataset, name, plan.student.tokenizer, compatibility.vocab, compatibility.student_only)
        router_weight = self.router_aux_loss_coef if self.aux_loss_enabled else 0.0
        self._connect(build_parts(plan, self.model, self.accelerator, router_weight, logs_accuracy=True))

    def _prepare_dataset(
        self,
        dataset: Rows,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin,
        args: SFTConfig,
        packing: bool,
        formatting_func: Callable[[dict], str] | None,
        dataset_name: str,
    ) -> Rows:
        if self._plan is None:
            return super()._prepare_dataset(dataset, processing_class, args, packing, formatting_func, dataset_name)
        return sft_rows(self._plan, dataset, dataset_name, packing)

    def _encode_again(self, train: Rows, held_out: Rows) -> None:
        assert self._plan is not None
        if self._plan.student.eyes is not None:
            return super()._encode_again(train, held_out)
        if not self._skip_prepare_dataset:
            self.train_dataset, self.eval_dataset = sft_splits(self._plan, train, held_out)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.has_step and "train_runtime" not in logs:  # TRL's running count.
            logs["num_tokens" if self.model.training else "eval_num_tokens"] = self.tokens_trained_on
        super().log(logs, start_time)
