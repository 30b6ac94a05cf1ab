"""Generalized knowledge distillation of encoder-decoder models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from peft import PeftConfig, get_peft_model
from torch import Tensor, nn
from transformers import EvalPrediction, PreTrainedTokenizerBase, Seq2SeqTrainer, Seq2SeqTrainingArguments
from transformers.trainer_utils import EvalLoopOutput
from transformers.utils import ModelOutput

from ..config.declaring import option, refuse_first
from ..config.options import (
    TokenOptions,
)
from ..config.safe_config import UNSET, SafeConfig
from ..config.sampling_options import GenerationOptions, refusals_of_settings
from ..config.teacher_entries import ModelSource, TeacherSource, read_entries
from ..core._compat import shadowed
from ..core.distributed import is_sharded, reshard
from ..data.batching.batches import Tensors
from ..data.batching.padding import pad
from ..data.prepare import Rows
from ..generation.decoding import cache_for_generate
from ..layouts.seq2seq import decoder_inputs
from ..losses.functional import IGNORE
from ..models.loading.languages import start_token
from ..wiring.planning import make_plan
from .bridge.training import Bridge
from .student import adapter_config, load_student

_Ids = np.ndarray | Tensor | list["_Ids"] | None


@dataclass
class Seq2SeqGKDConfig(GenerationOptions, TokenOptions, SafeConfig, Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments`, plus the options in `docs/reference/options.md`."""

    FIRST_LENGTHS = {"max_prompt_length": 512, "max_target_length": 256}

    max_prompt_length: int | None = option(UNSET, "Cut a source to so many tokens. Default: nothing is cut.")
    max_target_length: int | None = option(UNSET, "Cut a target of the data set likewise.", 1)
    source_language: str | None = option(None, "For a translation model: its code for the sources, such as `eng_Latn`.")
    target_language: str | None = option(None, "And for the targets.", on_resume="refuse")
    generation_kwargs: dict[str, Any] | str | None = option(
        None, "Further settings for every sample, such as `num_beams`. Beams search, unless `do_sample` is among them."
    )
    encoder_hidden_layer_map: dict[str, int] | str | None = option(None, "`hidden_layer_map` for the encoder.")
    model_init_kwargs: dict[str, Any] | str | None = option(
        None, "Passed to the student's `from_pretrained`.", on_resume="ignore"
    )
    trust_remote_code: bool = option(False, "Allow models that bring their own code.", on_resume="ignore")
    dataset_num_proc: int | None = option(None, "Processes for tokenizing.", on_resume="ignore")

    def _check(self) -> None:
        refuse_first(refusals_of_settings(self.generation_kwargs))

    def own_generation_settings(self) -> dict[str, Any]:
        own = self.generation_kwargs if isinstance(self.generation_kwargs, dict) else {}
        searches = own.get("num_beams", 1) > 1 and not own.get("do_sample")
        return ({"do_sample": False, "temperature": None, "top_k": None, "top_p": None} if searches else {}) | own


class Seq2SeqGKDTrainer(Bridge, Seq2SeqTrainer):
    """`Seq2SeqTrainer` with `GKDTrainer`'s loss, teacher and sampling. With no teacher it fine-tunes on cross-entropy.

    Rows are text, or are tokenized already. A `data_collator`, such as `DataCollatorForSeq2Seq`, gets them as they are.
    """

    def __init__(
        self,
        model: ModelSource | None = None,
        args: Seq2SeqGKDConfig | None = None,
        data_collator: Callable | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        teacher_model: TeacherSource | None = None,
        peft_config: PeftConfig | None = None,
        **kwargs: Any,
    ) -> None:
        args = Seq2SeqGKDConfig.of(args)
        if kwargs.get("compute_loss_func") or kwargs.get("model_init"):
            raise ValueError(
                "`compute_loss_func` and `model_init` are not supported. Use the loss weights and `model`."
            )
        tokenizer = getattr(data_collator, "tokenizer", None) if processing_class is None else processing_class
        plan = make_plan(args, model, read_entries(args, teacher_model), tokenizer, seq2seq=True)
        if data_collator is None:
            data_collator, train_dataset, eval_dataset = self._encode(plan, train_dataset, eval_dataset)
        student = load_student(plan, model)
        peft_config = adapter_config(plan, student, peft_config)
        if peft_config is not None:  # ZeRO-3 needs the adapter in the base model's dtype.
            student = get_peft_model(student, peft_config, autocast_adapter_dtype=not is_sharded(student))
        super().__init__(student, args, data_collator, train_dataset, eval_dataset, plan.processing_class, **kwargs)
        self._connect(plan)

    def _plain_outputs(self, model: nn.Module, inputs: Tensors) -> ModelOutput:
        shifted = decoder_inputs(
            self._labels(inputs), start_token(self.model), self.distillation_parts.plan.batches.pad_id
        )
        source = {key: inputs[key] for key in ("input_ids", "attention_mask") if key in inputs}
        return model(**self._prepare_inputs(source), decoder_input_ids=shifted, use_cache=False)

    def _labels(self, inputs: Tensors) -> Tensor:
        """A batch to predict for may have none."""
        labels = inputs.get("labels")
        return self._prepare_input(pad([[]] * len(inputs["input_ids"]), IGNORE) if labels is None else labels)

    def _predictions(self, model: nn.Module, inputs: Tensors) -> tuple[Tensor, Tensor]:
        batches, sampling = self.distillation_parts.plan.batches, self.distillation_parts.sampling
        batch = self._prepare_inputs(batches.padded(self._rows(inputs)))
        if not self.args.predict_with_generate:
            return super()._predictions(model, batch)
        sampler = (self._evaluating or self._start_evaluation([inputs]))[0]
        assert sampler is not None
        student = sampler.frozen.model
        options = {key: value for key, value in getattr(self, "_gen_kwargs", {}).items() if value is not None}
        if not ({"max_length", "max_new_tokens"} & set(options) or self.args.generation_config):
            options["max_new_tokens"] = sampler.sampling.config.max_new_tokens
        with self.accelerator.autocast():
            source = {key: batch[key] for key in ("input_ids", "attention_mask")} | cache_for_generate(student)
            sequences = student.generate(**source, **options | {"use_cache": True, "synced_gpus": is_sharded(student)})
        reshard(student)
        # What follows a row's end depends on its neighbours, so it is cut. The start token can be an EOS, as in BART.
        rows = [row[:1] + sampling.until_stop(row[1:]) for row in sequences.tolist()]
        return pad(rows, batches.pad_id).to(sequences.device), batch["labels"]

    def _decodable(self, ids: _Ids) -> _Ids:
        """Trainer pads with -100 when it joins batches and ranks, which no tokenizer can decode."""
        if isinstance(ids, list):
            return [self._decodable(part) for part in ids]
        if isinstance(ids, np.ndarray):
            return np.where(ids == IGNORE, self.distillation_parts.plan.batches.pad_id, ids)
        return None if ids is None else ids.masked_fill(ids == IGNORE, self.distillation_parts.plan.batches.pad_id)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        if not self.args.predict_with_generate:
            return super().evaluation_loop(*args, **kwargs)
        metrics = self.compute_metrics

        def on_decodable(found: EvalPrediction, **options: bool) -> dict:
            ids = map(
                self._decodable,
                (found.predictions, found.label_ids, None if isinstance(found.inputs, dict) else found.inputs),
            )
            return metrics(EvalPrediction(*ids, found.losses), **options)

        with shadowed(self, "compute_metrics", metrics and on_decodable):
            output = super().evaluation_loop(*args, **kwargs)
        return output._replace(
            predictions=self._decodable(output.predictions), label_ids=self._decodable(output.label_ids)
        )
