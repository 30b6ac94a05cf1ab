"""Generalized knowledge distillation (Agarwal et al. 2024) of causal language models."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import trl

from .._compat import TrlGKDConfig, TrlGKDTrainer, shadowed
from ..data.collator import RowCollator, pad_id
from ..data.layouts import Batch, CausalLayout
from ..distributed import world_size
from ..generation.sampling import Sampling
from ..setup.models import load_student
from ..setup.options import GenerationOptions, TokenOptions, VllmOptions, check_choice, option, upgraded
from ..setup.plan import make_plan
from .causal import around_trl_init, choose_padding
from .on_policy import OnPolicyDistiller


@dataclass
class GKDConfig(VllmOptions, GenerationOptions, TokenOptions, TrlGKDConfig):
    """TRL's `GKDConfig`, with the same defaults and meaning, plus the options in `docs/options.md`."""

    _VALID_DICT_FIELDS = list({*TrlGKDConfig._VALID_DICT_FIELDS, *TokenOptions.DICT_FIELDS})

    loss_on: str = option("all_turns", "`all_turns`, or `last_turn`, which is what TRL does.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_token_options()
        self._check_generation_options()
        check_choice(self, "loss_on", ("all_turns", "last_turn"))
        if self.packing:
            raise ValueError(
                "`packing` would join the prompts that GKD samples from. Use `padding_free`, or SFTTrainer."
            )


class GKDTrainer(OnPolicyDistiller, TrlGKDTrainer):
    """A drop-in for `trl.experimental.gkd.GKDTrainer`.

    `model` and `teacher_model` are names, paths or loaded models. Give the teacher by name to have it sharded as it
    loads. A custom `data_collator` gets the rows as they are, and must return `input_ids` and `labels`.
    """

    def __init__(
        self,
        model: Any = None,
        teacher_model: Any = None,
        args: GKDConfig | None = None,
        data_collator: Callable | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Callable | None = None,
        callbacks: list | None = None,
        optimizers: tuple = (None, None),
        preprocess_logits_for_metrics: Callable | None = None,
        peft_config: Any = None,
        formatting_func: Callable | None = None,
        quantization_config: Any = None,
    ) -> None:
        args = upgraded(args, GKDConfig)
        args.remove_unused_columns = False
        args.dataset_kwargs = (args.dataset_kwargs or {}) | {"skip_prepare_dataset": True}
        plan = make_plan(args, model, teacher_model, processing_class)
        plan.formatting_func = formatting_func
        if args.use_vllm:
            from ..rollouts.vllm import VllmSampler, refuse_for_vllm

            refuse_for_vllm(plan.student.config, peft_config, self._samples_its_own_way())
        layout = CausalLayout(pad_id(plan.student.tokenizer))
        if data_collator is None:
            train_dataset, eval_dataset = plan.prepare(train_dataset, "train"), plan.prepare(eval_dataset, "eval")
            data_collator = RowCollator(plan.encoder(training=False), layout)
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
                peft_config=peft_config,
            )
        self._start_distilling(plan, layout)
        choose_padding(layout, args, self.model, self.teacher_model)
        if args.use_vllm:
            self._vllm = VllmSampler(self.model, self.accelerator, self.processing_class, args)

    def _samples_its_own_way(self) -> bool:
        return self.generate_on_policy_outputs is not TrlGKDTrainer.generate_on_policy_outputs

    def _sampling(self, temperature: float | None = None) -> Sampling:
        custom = self.generate_on_policy_outputs if self._samples_its_own_way() else None
        return replace(super()._sampling(temperature), custom=custom)

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self.generalized_jsd_loss is TrlGKDTrainer.generalized_jsd_loss:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        # A subclass's own loss needs whole logits.
        share = None if num_items_in_batch is None else num_items_in_batch / world_size()
        return TrlGKDTrainer.compute_loss(self, model, inputs, return_outputs, share)
