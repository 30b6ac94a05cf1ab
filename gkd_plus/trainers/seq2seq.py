"""Generalized knowledge distillation of encoder-decoder models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from peft import get_peft_model
from transformers import EvalPrediction, Seq2SeqTrainer, Seq2SeqTrainingArguments

from .._compat import shadowed
from ..data.collator import RowCollator, pad_id
from ..data.layouts import Batch, Seq2SeqLayout, pad
from ..distributed import is_sharded, reshard
from ..generation.decoding import cache_for_generate
from ..losses.functional import IGNORE
from ..setup.models import load_student
from ..setup.options import GenerationOptions, TokenOptions, check_range, option, upgraded
from ..setup.plan import make_plan
from .on_policy import OnPolicyDistiller


@dataclass
class Seq2SeqGKDConfig(GenerationOptions, TokenOptions, Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments`, plus the options in `docs/options.md`."""

    _VALID_DICT_FIELDS = [
        *Seq2SeqTrainingArguments._VALID_DICT_FIELDS,
        *TokenOptions.DICT_FIELDS,
        "model_init_kwargs",
        "encoder_hidden_layer_map",
    ]

    max_prompt_length: int | None = option(512, "The most tokens in a source.")
    max_target_length: int | None = option(256, "The most tokens in a target from the data set.")
    encoder_hidden_layer_map: dict[str, int] | str | None = option(None, "`hidden_layer_map` for the encoder.")
    model_init_kwargs: dict[str, Any] | str | None = option(None, "Passed to the student's `from_pretrained`.")
    trust_remote_code: bool = option(False, "Allow models that bring their own code.")
    dataset_num_proc: int | None = option(None, "Processes for tokenizing.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_token_options()
        self._check_generation_options()
        check_range(self, "max_target_length", 1)


class Seq2SeqGKDTrainer(OnPolicyDistiller, Seq2SeqTrainer):
    """`Seq2SeqTrainer` with `GKDTrainer`'s loss, teacher and sampling. With no teacher it fine-tunes on cross-entropy.

    Rows are text, or are tokenized already. A `data_collator`, such as `DataCollatorForSeq2Seq`, gets them as they are.
    """

    def __init__(
        self,
        model: Any = None,
        args: Seq2SeqGKDConfig | None = None,
        data_collator: Callable | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        teacher_model: Any = None,
        peft_config: Any = None,
        **kwargs: Any,
    ) -> None:
        args = upgraded(args, Seq2SeqGKDConfig)
        if kwargs.get("compute_loss_func") or kwargs.get("model_init"):
            raise ValueError(
                "`compute_loss_func` and `model_init` are not supported. Use the loss weights and `model`."
            )
        tokenizer = getattr(data_collator, "tokenizer", None) if processing_class is None else processing_class
        plan = make_plan(args, model, teacher_model, tokenizer, seq2seq=True)
        layout = Seq2SeqLayout(pad_id(plan.student.tokenizer))
        if data_collator is None:
            train_dataset, eval_dataset = plan.prepare(train_dataset, "train"), plan.prepare(eval_dataset, "eval")
            data_collator = RowCollator(plan.encoder(training=False), layout)
        model = load_student(plan, model)
        if peft_config is not None:  # ZeRO-3 needs the adapter in the base model's dtype.
            model = get_peft_model(model, peft_config, autocast_adapter_dtype=not is_sharded(model))
        layout.decoder_inputs = model.prepare_decoder_input_ids_from_labels
        super().__init__(model, args, data_collator, train_dataset, eval_dataset, plan.processing_class, **kwargs)
        self._start_distilling(plan, layout)

    def _predictions(self, model: Any, inputs: Batch) -> tuple[Any, Any]:
        if not self.args.predict_with_generate:
            return super()._predictions(model, self._aligned(inputs))
        batch, student = self._aligned(inputs), self._gathered_for_evaluation()
        options = {key: value for key, value in getattr(self, "_gen_kwargs", {}).items() if value is not None}
        if not ({"max_length", "max_new_tokens"} & set(options) or self.args.generation_config):
            options["max_new_tokens"] = self.generation_config.max_new_tokens
        with self.accelerator.autocast():
            source = {key: batch[key] for key in ("input_ids", "attention_mask")} | cache_for_generate(student)
            sequences = student.generate(**source, **options | {"use_cache": True, "synced_gpus": is_sharded(student)})
        reshard(student)
        # What follows a row's end depends on its neighbours, so it is cut. The start token can be an EOS, as in BART.
        rows = [row[:1] + self._sampling().until_stop(row[1:]) for row in sequences.tolist()]
        return pad(rows, self._layout.pad_id).to(sequences.device), batch["labels"]

    def _decodable(self, ids: Any) -> Any:
        """Trainer pads with -100 when it joins batches and ranks, which no tokenizer can decode."""
        if isinstance(ids, list):
            return [self._decodable(part) for part in ids]
        if isinstance(ids, np.ndarray):
            return np.where(ids == IGNORE, self._layout.pad_id, ids)
        return None if ids is None else ids.masked_fill(ids == IGNORE, self._layout.pad_id)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not self.args.predict_with_generate:
            return super().evaluation_loop(*args, **kwargs)
        metrics = self.compute_metrics

        def on_decodable(found: EvalPrediction, **options: Any) -> dict:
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
