"""TRL's supervised fine-tuning, with an optional teacher."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import trl
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from .._compat import around_trl_init, json_options, shadowed
from ..data.collator import RowCollator
from ..data.prepare import Rows, check_vocabulary, named_splits
from ..data.trl_pipeline import prepared_for_sft
from ..data.trl_rows import to_trl_format
from ..setup.encoders import encoder_of, prepared_rows
from ..setup.models import adapter_config, load_student
from ..setup.option_checks import option, refuse_unless_default
from ..setup.options import AUTOMATIC, PADDING_FREE, TokenOptions, checked_columns, upgraded
from ..setup.parts import build_parts
from ..setup.plan import Plan
from ..setup.planning import make_plan
from ..setup.teacher_plan import ModelSource, TeacherSource, listed_teachers
from ..setup.teacher_refusals import refuse_by_options
from ..setup.vision import any_images
from ..setup.vision_options import VisionOptions
from ..teachers.compatibility import describe
from ..teachers.loading import loading_kwargs
from .bridge import Bridge


@dataclass
class SFTConfig(TokenOptions, trl.SFTConfig):
    """TRL's `SFTConfig`, plus the options in `docs/options.md`. The weights apply only with a teacher."""

    _VALID_DICT_FIELDS = json_options(trl.SFTConfig) + TokenOptions.DICT_FIELDS

    padding_free: bool = option(AUTOMATIC, PADDING_FREE)
    ce_weight: float = option(1.0, "Weight of cross-entropy.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_token_options()


def _refuse_another_loss(args: SFTConfig, has_own_function: object) -> None:
    if args.loss_type != "nll" or has_own_function:
        raise ValueError("With a teacher the loss is set by its weights. Drop `loss_type` and `compute_loss_func`.")


def _encodes_images(args: SFTConfig, model: ModelSource, teacher: TeacherSource | None, *data: Rows) -> bool:
    """Without a teacher, the image columns that TRL itself reads are left to it."""
    if not listed_teachers(args, teacher) and {"image", "images"} & set(next(iter(data[0] or ()), ())):
        return False
    if not isinstance(model, str | Path):
        return hasattr(model.config, "vision_config") and any_images(data, args.dataset_columns)
    student = describe(str(model), loading_kwargs(args.model_init_kwargs, args.trust_remote_code))
    return student.takes_images and any_images(data, args.dataset_columns)


class SFTTrainer(Bridge, trl.SFTTrainer):
    """`trl.SFTTrainer`, with its arguments and data pipeline, plus `teacher_model`. Without one it is TRL's."""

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
        args = upgraded(args, SFTConfig)
        if data_collator is None and _encodes_images(args, model, teacher_model, train_dataset, eval_dataset):
            named = dict(zip(list(signature(trl.SFTTrainer).parameters)[6:], trl_args, strict=False)) | trl_kwargs
            self._init_with_images(model, args, teacher_model, (train_dataset, eval_dataset), processing_class, named)
            return
        if not (args.dataset_kwargs or {}).get("skip_prepare_dataset") and not trl_kwargs.get("formatting_func"):
            # Not in `_prepare_dataset`, because TRL picks its masks from the first training row before that.
            train_dataset = to_trl_format(
                train_dataset, "train", checked_columns(args.dataset_columns), args.dataset_text_field
            )
        data = data_collator, train_dataset, eval_dataset
        if not listed_teachers(args, teacher_model):
            refuse_by_options(args, [], seq2seq=False)
            needs_a_step = *VisionOptions.__annotations__, "micro_batch_tokens"
            refuse_unless_default(args, "a teacher, or a file of rows with images", *needs_a_step)
            super().__init__(model, args, *data, processing_class, *trl_args, **trl_kwargs)
            return
        _refuse_another_loss(args, trl_kwargs.get("compute_loss_func") or any(trl_args[:1]))
        plan = make_plan(args, model, teacher_model, processing_class)
        model = load_student(plan, model, trl_kwargs.pop("quantization_config", None))
        with around_trl_init(model, args):
            super().__init__(model, args, *data, plan.processing_class, *trl_args, **trl_kwargs)
        compatibility = plan.compatibility
        for name, dataset in named_splits(self.train_dataset, self.eval_dataset):
            check_vocabulary(dataset, name, plan.student.tokenizer, compatibility.vocab, compatibility.student_only)
        self._connect_step(plan)

    def _init_with_images(
        self,
        model: ModelSource,
        args: SFTConfig,
        teacher: TeacherSource | None,
        data: tuple[Rows, Rows],
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None,
        trl_kwargs: dict[str, Any],
    ) -> None:
        """Two processors can agree only on the answers, so these rows go through our encoder and not through TRL's."""
        _refuse_another_loss(args, trl_kwargs.get("compute_loss_func"))
        if args.completion_only_loss is False:
            raise ValueError("With images only the answers get a loss. Leave out `completion_only_loss`.")
        args.remove_unused_columns = False
        args.dataset_kwargs = (args.dataset_kwargs or {}) | {"skip_prepare_dataset": True}
        plan = make_plan(args, model, teacher, processing_class, needs_teacher=False, data=data)
        plan.formatting_func = trl_kwargs.get("formatting_func")
        collator = RowCollator(encoder_of(plan, training=False), plan.batches)
        splits = prepared_rows(plan, data[0], "train"), prepared_rows(plan, data[1], "eval")
        student = load_student(plan, model, trl_kwargs.pop("quantization_config", None))
        trl_kwargs["peft_config"] = adapter_config(plan, student, trl_kwargs.get("peft_config"))
        with around_trl_init(student, args), shadowed(args, "assistant_only_loss", False):
            super().__init__(student, args, collator, *splits, plan.processing_class, **trl_kwargs)
        self._connect_step(plan)

    def _connect_step(self, plan: Plan) -> None:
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
        inherited = super()._prepare_dataset

        def trls(rows: Rows, packs: bool) -> Rows:
            function = None if "input_ids" in next(iter(rows), {}) and rows is not dataset else formatting_func
            return inherited(rows, processing_class, args, packs, function, dataset_name)

        if isinstance(processing_class, ProcessorMixin):  # It renders the turns its own way.
            if formatting_func is None and dataset_name != "train":
                dataset = to_trl_format(
                    dataset, dataset_name, checked_columns(args.dataset_columns), args.dataset_text_field
                )
            return trls(dataset, packing)
        formatted = formatting_func is not None
        return prepared_for_sft(
            dataset, dataset_name, processing_class, self.chat_template, args, packing, trls, formatted
        )

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.has_step and "train_runtime" not in logs:  # TRL's running count.
            logs["num_tokens" if self.model.training else "eval_num_tokens"] = self.tokens_trained_on
        super().log(logs, start_time)
