"""Generalized knowledge distillation (Agarwal et al. 2024) of causal language models."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import trl
from peft import PeftConfig
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, ProcessorMixin, TrainerCallback

from ..config.declaring import option
from ..config.foreign_options import gold_hint
from ..config.options import (
    AUTOMATIC,
    MAX_LENGTH,
    PADDING_FREE,
    TokenOptions,
)
from ..config.safe_config import UNSET, SafeConfig
from ..config.sampling_options import GenerationOptions, VllmOptions, with_trainers_own
from ..config.teacher_entries import ModelSource, TeacherSource, read_entries
from ..core._compat import TrlGKDConfig, TrlGKDTrainer, around_trl_init, shadowed
from ..data.prepare import Rows
from ..types import WHOLE_LOGITS
from ..wiring.parts import Schedule
from ..wiring.planning import make_plan
from .bridge.training import Bridge
from .student import adapter_config, load_student, refuse_for_vllm


@dataclass
class GKDConfig(VllmOptions, GenerationOptions, TokenOptions, SafeConfig, TrlGKDConfig):
    """TRL's `GKDConfig`, with the same meaning and no default length, plus those in `docs/reference/options.md`."""

    FIRST_LENGTHS = {"max_length": 1024}

    max_length: int | None = option(UNSET, MAX_LENGTH, 2)
    padding_free: bool = option(AUTOMATIC, PADDING_FREE, on_resume="ignore")
    loss_on: str = option(
        "all_turns", "`all_turns`, or `last_turn`, which is what TRL does.", choices=("all_turns", "last_turn")
    )

    def __new__(cls, *args: object, **options: object) -> "GKDConfig":
        if hint := gold_hint(options.keys() - {each.name for each in fields(cls)}):
            raise TypeError(hint)
        return super().__new__(cls)

    def _check(self) -> None:
        if self.packing:
            raise ValueError(
                "`packing` would join the prompts that GKD samples from. Use `padding_free`, or SFTTrainer."
            )


class GKDTrainer(Bridge, TrlGKDTrainer):
    """A drop-in for `trl.experimental.gkd.GKDTrainer`.

    `model` and `teacher_model` are names, paths or loaded models. Give the teacher by name to have it sharded as it
    loads. A custom `data_collator` gets the rows as they are, and must return `input_ids` and `labels`.
    """

    def __init__(
        self,
        model: ModelSource | None = None,
        teacher_model: TeacherSource | None = None,
        args: GKDConfig | None = None,
        data_collator: Callable | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | None = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        compute_metrics: Callable | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple = (None, None),
        preprocess_logits_for_metrics: Callable | None = None,
        peft_config: PeftConfig | None = None,
        formatting_func: Callable | None = None,
        quantization_config: BitsAndBytesConfig | None = None,
        reward_funcs: Callable | str | list[Callable | str] | None = None,
        tools: list[Callable] | None = None,
        environment_factory: Callable | dict[str, Callable] | None = None,
    ) -> None:
        args = GKDConfig.of(args, strict=True)
        args = with_trainers_own(args, reward_funcs=reward_funcs, tools=tools, environment_factory=environment_factory)
        args.remove_unused_columns = False
        args.dataset_kwargs = (args.dataset_kwargs or {}) | {"skip_prepare_dataset": True}
        data = (train_dataset, eval_dataset) if data_collator is None else ()
        plan = make_plan(args, model, read_entries(args, teacher_model), processing_class, data=data)
        if plan.student.image_inputs and (
            self._overridden("generate_on_policy_outputs") or self._overridden("generalized_jsd_loss")
        ):
            raise ValueError(
                "Your `generate_on_policy_outputs` or `generalized_jsd_loss` would get no images. Drop it."
            )
        plan.formatting_func = formatting_func
        if self._overridden("generalized_jsd_loss"):
            plan.require(WHOLE_LOGITS, "Your `generalized_jsd_loss`")
            if args.distillation_mode:
                raise ValueError("`distillation_mode` has no effect without the built-in divergence. Leave it out.")
        if args.use_vllm and self._overridden("generate_on_policy_outputs"):
            raise ValueError("vLLM does not call your `generate_on_policy_outputs`. Drop the override, or `use_vllm`.")
        refuse_for_vllm(plan, peft_config)
        if (plan.toolbox or any(each.align_tokenizers for each in plan.entries)) and (data_collator or formatting_func):
            raise ValueError(
                "Tools and `align_tokenizers` need the turns, which a `data_collator` or `formatting_func` hides."
            )
        if data_collator is None:
            data_collator, train_dataset, eval_dataset = self._encode(plan, train_dataset, eval_dataset)
        model = load_student(plan, model, quantization_config)

        # TRL's GKDTrainer.__init__ refuses heads of different widths and loads the whole teacher, so it is skipped.
        # The two options are for TRL's own collator, and it refuses them beside any other.
        with (
            around_trl_init(model, args),
            shadowed(args, "padding_free", False),
            shadowed(args, "assistant_only_loss", False),
        ):
            trl.SFTTrainer.__init__(
                self,
                model,
                args=args,
                data_collator=data_collator,
                train_dataset=train_dataset,
                eval_dataset=eval_dataset,
                processing_class=plan.processing_class,
                compute_metrics=compute_metrics,
                callbacks=callbacks,
                optimizers=optimizers,
                preprocess_logits_for_metrics=preprocess_logits_for_metrics,
                peft_config=adapter_config(plan, model, peft_config),
            )
        self._connect(plan, args.router_aux_loss_coef or 0.0)

    def _overridden(self, name: str) -> Callable | None:
        """A subclass's own version of one of TRL's static methods."""
        return None if getattr(self, name) is getattr(TrlGKDTrainer, name) else getattr(self, name)

    def _schedule(self) -> Schedule:
        own_sampler, own_loss = self._overridden("generate_on_policy_outputs"), self._overridden("generalized_jsd_loss")
        return replace(super()._schedule(), own_sampler=own_sampler, own_loss=own_loss)
