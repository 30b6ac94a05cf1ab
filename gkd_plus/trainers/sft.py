"""TRL's supervised fine-tuning, with an optional teacher."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import trl

from ..data.collator import pad_id
from ..data.layouts import CausalLayout
from ..data.prepare import check_vocabulary
from ..data.trl_rows import to_trl_format
from ..setup.models import load_student
from ..setup.options import TokenOptions, option, upgraded
from ..setup.plan import make_plan
from .causal import around_trl_init, choose_padding
from .evaluation import EvaluatingDistiller
from .objective import Weights


@dataclass
class SFTConfig(TokenOptions, trl.SFTConfig):
    """TRL's `SFTConfig`, plus the options in `docs/options.md`. The weights apply only with a teacher."""

    _VALID_DICT_FIELDS = trl.SFTConfig._VALID_DICT_FIELDS + TokenOptions.DICT_FIELDS

    ce_weight: float = option(1.0, "Weight of cross-entropy.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_token_options()


class SFTTrainer(EvaluatingDistiller, trl.SFTTrainer):
    """`trl.SFTTrainer`, with its arguments and data pipeline, plus `teacher_model`. Without one it is TRL's."""

    def __init__(
        self,
        model: Any,
        args: SFTConfig | None = None,
        data_collator: Callable | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *trl_args: Any,
        teacher_model: Any = None,
        **trl_kwargs: Any,
    ) -> None:
        args = upgraded(args, SFTConfig)
        if not (args.dataset_kwargs or {}).get("skip_prepare_dataset") and not trl_kwargs.get("formatting_func"):
            # Not in `_prepare_dataset`, because TRL picks its masks from the first training row before that.
            train_dataset = to_trl_format(train_dataset, "train", args.dataset_columns, args.dataset_text_field)
        data = data_collator, train_dataset, eval_dataset
        if teacher_model is None and not (args.teacher_model_name_or_path or args.teacher_cache_dir):
            super().__init__(model, args, *data, processing_class, *trl_args, **trl_kwargs)
            return
        if args.loss_type != "nll" or trl_kwargs.get("compute_loss_func") or any(trl_args[:1]):
            raise ValueError("With a teacher the loss is set by its weights. Drop `loss_type` and `compute_loss_func`.")
        plan = make_plan(args, model, teacher_model, processing_class)
        model = load_student(plan, model, trl_kwargs.pop("quantization_config", None))
        with around_trl_init(model, args):
            super().__init__(model, args, *data, plan.processing_class, *trl_args, **trl_kwargs)
        compatibility = plan.compatibility
        for name, dataset, _ in self._splits():
            check_vocabulary(dataset, name, plan.student.tokenizer, compatibility.vocab, compatibility.student_only)
        layout = CausalLayout(pad_id(plan.student.tokenizer))
        self._start_distilling(plan, layout)
        choose_padding(layout, args, self.model, self.teacher_model)
        self._check_cache()

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, formatting_func: Any, dataset_name: str
    ) -> Any:
        if formatting_func is None and dataset_name != "train":
            dataset = to_trl_format(dataset, dataset_name, args.dataset_columns, args.dataset_text_field)
        return super()._prepare_dataset(dataset, processing_class, args, packing, formatting_func, dataset_name)

    def _weights(self) -> Weights:
        steps = getattr(self, "current_gradient_accumulation_steps", 1)
        balanced = self.aux_loss_enabled and self.model.training
        return replace(super()._weights(), router=self.router_aux_loss_coef / steps if balanced else 0.0)
