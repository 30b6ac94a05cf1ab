"""TRL's supervised fine-tuning, with an optional teacher."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

import trl
from peft import PeftModel
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from ..config.declaring import option
from ..config.options import (
    AUTOMATIC,
    MAX_LENGTH,
    PADDING_FREE,
    TokenOptions,
)
from ..config.plan import Plan
from ..config.safe_config import UNSET, SafeConfig
from ..config.teacher_entries import ModelSource, TeacherSource, read_entries
from ..core._compat import around_trl_init, shadowed
from ..core.distributed import note
from ..data.prepare import Rows, check_vocabulary, named_splits
from ..models.loading.overwriting import refuse_to_overwrite_base
from ..wiring.planning import make_plan
from ..wiring.unused_options import OF_A_CONFIG, WITHOUT_A_STEP, WITHOUT_A_TEACHER, Need, unused_options
from .bridge.training import Bridge
from .sft_rows import is_left_to_trl, sft_rows, sft_splits
from .student import adapter_config, export_of, load_student, ready_student


@dataclass
class SFTConfig(TokenOptions, SafeConfig, trl.SFTConfig):
    """TRL's `SFTConfig`, plus the options in `docs/reference/options.md`. The weights apply only with a teacher."""

    FIRST_LENGTHS = {"max_length": 1024}

    max_length: int | None = option(UNSET, f"{MAX_LENGTH} With `packing` it is a block's length.")
    padding_free: bool = option(AUTOMATIC, PADDING_FREE, on_resume="ignore")
    ce_weight: float = option(1.0, "Weight of cross-entropy.")


def _refuse_another_loss(args: SFTConfig, has_own_function: object) -> None:
    if args.loss_type != "nll" or has_own_function:
        raise ValueError("With a teacher the loss is set by its weights. Drop `loss_type` and `compute_loss_func`.")


def _name_unused(args: SFTConfig, needs: list[Need]) -> None:
    for message in unused_options(args, needs):
        note(message)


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
        args, data = SFTConfig.of(args), [train_dataset, eval_dataset]
        trl_kwargs |= dict(zip(list(signature(trl.SFTTrainer).parameters)[6:], trl_args, strict=False))
        entries = read_entries(args, teacher_model)
        if entries:
            _refuse_another_loss(args, trl_kwargs.get("compute_loss_func"))
        elif is_left_to_trl(args, train_dataset):
            _name_unused(args, OF_A_CONFIG + WITHOUT_A_TEACHER + WITHOUT_A_STEP)
            super().__init__(model, args, data_collator, *data, processing_class, **trl_kwargs)
            if isinstance(self.model, PeftModel):
                refuse_to_overwrite_base(args.output_dir, self.model.config.name_or_path)
            return
        ours = data if data_collator is None else ()
        plan = self._plan = make_plan(args, model, entries, processing_class, data=ours)
        plan.formatting_func, has_step = (
            trl_kwargs.get("formatting_func"),
            bool(entries or plan.student.image_inputs),
        )
        if plan.student.image_inputs is not None:
            _ready_for_images(args, trl_kwargs.get("compute_loss_func"))
            data_collator, *data = self._encode(plan, *data)
        elif not has_step:
            _name_unused(args, WITHOUT_A_STEP)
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
        for name, dataset in (
            named_splits(self.train_dataset, self.eval_dataset) if not plan.student.image_inputs else ()
        ):
            check_vocabulary(dataset, name, plan.student.tokenizer, compatibility.vocab, compatibility.student_only)
        router_weight = self.router_aux_loss_coef if self.aux_loss_enabled else 0.0
        self._connect(plan, router_weight)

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
        if self._plan.student.image_inputs is not None:
            return super()._encode_again(train, held_out)
        if not self._skip_prepare_dataset:
            self.train_dataset, self.eval_dataset = sft_splits(self._plan, train, held_out)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.has_step and "train_runtime" not in logs:  # TRL's running count.
            logs["num_tokens" if self.model.training else "eval_num_tokens"] = self.tokens_trained_on
        super().log(logs, start_time)
