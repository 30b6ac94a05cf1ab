"""TRL's on-policy `DistillationTrainer`, on our step."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import trl
from datasets import IterableDataset
from peft import PeftConfig
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, ProcessorMixin, TrainerCallback

from ..config.declaring import check_range, option, refuse_first
from ..config.options import (
    AUTOMATIC,
    MAX_LENGTH,
    PADDING_FREE,
    TokenOptions,
)
from ..config.safe_config import SafeConfig
from ..config.sampling_options import GenerationOptions, refusals_of_settings, with_trainers_own
from ..config.teacher_entries import ModelSource, TeacherSource, read_entries
from ..core._compat import BareDistillationTrainer, shadowed
from ..core.distributed import gathered
from ..data.encode.lengths import UNBOUNDED
from ..data.prepare import Rows
from ..step import Window
from ..wiring.parts import Schedule
from ..wiring.planning import make_plan
from .bridge.training import Bridge
from .student import adapter_config, load_student, refuse_for_vllm


@dataclass
class DistillationConfig(GenerationOptions, TokenOptions, SafeConfig, trl.DistillationConfig):
    """TRL's `DistillationConfig`, with the same defaults and meaning, plus those in `docs/reference/options.md`."""

    beta: float = option(1.0, "For `jsd`: the teacher's weight in the mixture. 0 is forward KL and 1 reverse KL.")
    temperature: float = option(1.0, "Of sampling and of the loss, which it does not scale. 0 samples greedily.")
    lmbda: float = option(1.0, "The share of micro-batches that train on the student's own samples.")
    disable_dropout: bool = option(False, "Turn the student's dropout off.")
    max_length: int | None = option(None, MAX_LENGTH)
    padding_free: bool = option(AUTOMATIC, PADDING_FREE, on_resume="ignore")
    loss_on: str = option(
        "all_turns",
        "Of the data set's own answers, if `lmbda` is below 1: `all_turns` or `last_turn`.",
        choices=("all_turns", "last_turn"),
    )
    chat_template_path: str | None = option(
        None, "A `.jinja` file with another chat template for the student.", on_resume="ignore"
    )
    dataset_num_proc: int | None = option(None, "Processes for tokenizing.", on_resume="ignore")
    # These follow from `max_completion_length` and `temperature`.
    max_new_tokens: int = field(init=False, default=512)
    distill_temperature: float = field(init=False, default=1.0)

    dataset_text_field, eos_token = "text", None

    def _check(self) -> None:
        """Also works out the options that follow from TRL's."""
        for name, least in {"max_completion_length": 1, "temperature": 0, "max_length": 2}.items():
            check_range(self, name, least)
        own = self.generation_kwargs if isinstance(self.generation_kwargs, dict) else {}
        length = own.get("max_tokens" if self.use_vllm else "max_new_tokens", self.max_completion_length)
        self.max_new_tokens, self.distill_temperature = length or UNBOUNDED, self.temperature or 1.0
        refusals = {
            **refusals_of_settings(self.generation_kwargs),
            "`remove_unused_columns` is not supported, and no column that the model does not need reaches it. Leave it "
            "out.": self.remove_unused_columns,
            "vLLM has its own cache. Leave out `cache_implementation`.": self.use_vllm and self.cache_implementation,
            "`chat_template_path` must be a `.jinja` file here.": self.chat_template_path
            and not self.chat_template_path.endswith((".jinja", ".j2")),
        }
        refuse_first(refusals)

    def own_generation_settings(self) -> dict[str, Any]:
        cache = {"cache_implementation": self.cache_implementation} if self.cache_implementation else {}
        return {} if self.use_vllm else cache | (self.generation_kwargs or {})


class DistillationTrainer(Bridge, BareDistillationTrainer):
    """A drop-in for `trl.DistillationTrainer`. It also takes `reward_funcs`, as `trl.GRPOTrainer` does."""

    def __init__(
        self,
        model: ModelSource,
        teacher_model: TeacherSource | None = None,
        args: DistillationConfig | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | None = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        tools: list[Callable] | None = None,
        environment_factory: Callable | dict[str, Callable] | None = None,
        reward_funcs: Callable | str | list[Callable | str] | None = None,
    ) -> None:
        if args is None:
            name = model.config.name_or_path if hasattr(model, "config") else str(model)
            args = DistillationConfig(f"{name.rpartition('/')[2]}-Distillation")
        args = DistillationConfig.of(args, strict=True)
        args = with_trainers_own(args, reward_funcs=reward_funcs, tools=tools, environment_factory=environment_factory)
        if not args.shuffle_dataset:
            args.train_sampling_strategy = "sequential"
        elif isinstance(train_dataset, IterableDataset):
            train_dataset = train_dataset.shuffle(seed=args.seed)
        plan = make_plan(
            args, model, read_entries(args, teacher_model), processing_class, data=(train_dataset, eval_dataset)
        )
        refuse_for_vllm(plan, peft_config)
        collator, *data = self._encode(plan, train_dataset, eval_dataset)
        student = load_student(plan, model, quantization_config)
        # TRL sets the student up. It is given no teacher, tools or vLLM, which are the step's business.
        with shadowed(args, "use_vllm", False), shadowed(args, "model_init_kwargs", None):
            parts = {
                "callbacks": callbacks,
                "optimizers": optimizers,
                "peft_config": adapter_config(plan, student, peft_config),
            }
            super().__init__(student, None, args, *data, plan.processing_class, **parts)
        self.data_collator = collator
        self._connect(plan)

    def _schedule(self) -> Schedule:
        return replace(super()._schedule(), divergence_scale=self.args.distill_temperature**-2)

    def _observe(self, window: Window) -> None:
        super()._observe(window)
        if self.args.log_completions:  # TRL's `log` prints and stores them.
            tokenizer = self.distillation_parts.plan.student.tokenizer
            rows = [row for rows in window.batches for row in rows if row.source == "student"]
            texts = [
                tokenizer.batch_decode([r.prompt, r.input_ids[len(r.prompt) :]], skip_special_tokens=True) for r in rows
            ]
            for prompt, completion in gathered(texts):
                self._logs["prompt"].append(prompt)
                self._logs["completion"].append(completion)

    def _add_to_log(self, logs: dict[str, float]) -> None:
        super()._add_to_log(logs)
        logs["num_tokens"] = self.tokens_trained_on
        if "sample_length" in logs:  # Under TRL's names too.
            logs["completions/mean_length"] = logs["sample_length"]
            logs["completions/clipped_ratio"] = 1 - logs["sample_stop_rate"]
