"""Training and distillation of any `nn.Module`, described by adaptors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..config.declaring import option
from ..config.options import (
    DivergenceOptions,
    HiddenOptions,
)
from ..config.safe_config import SafeConfig
from ..core.distributed import note, together
from ..core.launch import refuse_data_parallel, student_is_sharded
from ..data.prepare import Rows
from ..models.loading.overwriting import refuse_to_overwrite_teacher
from ..models.projections import PREFIX, attach_projections, join_optimizer
from ..models.replica import inference
from ..runs.publishing import Publishing
from ..runs.record import loaded_teacher_settings
from ..runs.stopping import Stopping
from ..terms.adaptor import Found, paired, read_adaptor, weighted_terms
from ..wiring.unused_options import OF_A_CONFIG, WITHOUT_A_TEACHER, unused_options

Adaptor = Callable[[Any, Any], Mapping[str, Any]]


@dataclass
class AdaptorConfig(HiddenOptions, DivergenceOptions, SafeConfig, TrainingArguments):
    """`TrainingArguments`, plus the options in `docs/options.md`."""

    remove_unused_columns: bool = option(False, "Off by default, because an adaptor may read any column.")
    task_weight: float = option(1.0, "Weight of the sum of the adaptor's `losses`.", 0)
    attention_weight: float = option(0.0, "Weight of the mean squared error between attention maps.", 0)
    attention_layer_map: dict[str, int] | str | None = option(None, "`hidden_layer_map` for `attention`.")
    saves_per_epoch: int | None = option(
        None, "Save this many checkpoints an epoch. It replaces `save_strategy`.", 1, on_resume="ignore"
    )
    save_every_epochs: int = option(
        1, "With `saves_per_epoch`: save only in every n-th epoch, and in the last.", 1, on_resume="ignore"
    )


@dataclass
class _Checkpoints(TrainerCallback):
    on_checkpoint: Callable[..., None] | None

    def on_step_end(
        self,
        args: AdaptorConfig,
        state: TrainerState,
        control: TrainerControl,
        train_dataloader: DataLoader,
        **kwargs: object,
    ) -> None:
        if args.saves_per_epoch:
            steps = math.ceil(len(train_dataloader) / args.gradient_accumulation_steps)
            epoch, done = divmod(state.global_step - 1, steps)
            due = (done + 1) * args.saves_per_epoch // steps > done * args.saves_per_epoch // steps
            chosen = (epoch + 1) % args.save_every_epochs == 0 or epoch + 1 == state.num_train_epochs
            control.should_save = (due and chosen) or state.global_step >= state.max_steps

    def on_epoch_end(self, args: AdaptorConfig, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        control.should_save &= not args.saves_per_epoch

    def on_save(
        self, args: AdaptorConfig, state: TrainerState, control: TrainerControl, model: nn.Module, **kwargs: object
    ) -> None:
        with together(), inference(model):
            if self.on_checkpoint is not None and state.is_world_process_zero:
                self.on_checkpoint(model=model, step=state.global_step)


def _call(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, list | tuple) else model(batch)


class AdaptorTrainer(Publishing, Stopping, Trainer):
    """`Trainer` for any module. A dict batch is passed as `model(**batch)` and a tuple as `model(*batch)`.

    Args:
        adaptor: `adaptor(batch, outputs)` returns a dict with any of `losses`, `logits`, `logits_mask`, `hidden`,
            `attention`, `inputs_mask` (for those two) and `labels` (for `compute_metrics`).
        teacher_model: a module that takes the same batches. Each rank holds all of it.
        teacher_adaptor: by default the student's.
        batch_postprocessor: changes each batch before the models see it.
        checkpoint_callback: called as `checkpoint_callback(model=..., step=...)` on rank 0 after each checkpoint.
    """

    def __init__(
        self,
        model: nn.Module,
        args: AdaptorConfig | None = None,
        data_collator: Callable | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | None = None,
        *,
        adaptor: Adaptor,
        teacher_model: nn.Module | None = None,
        teacher_adaptor: Adaptor | None = None,
        batch_postprocessor: Callable[[Any], Any] | None = None,
        checkpoint_callback: Callable[..., None] | None = None,
        **kwargs: Any,
    ) -> None:
        args = AdaptorConfig.of(args)
        refuse_data_parallel(args)
        for message in unused_options(args, OF_A_CONFIG + WITHOUT_A_TEACHER * (teacher_model is None)):
            note(message)
        refuse_to_overwrite_teacher(args.output_dir, getattr(teacher_model, "name_or_path", ""))
        if student_is_sharded(args):
            raise ValueError("AdaptorTrainer does not support a sharded student. Launch it with DDP.")
        if args.saves_per_epoch and not hasattr(train_dataset, "__len__"):
            raise ValueError("A stream has no epochs to divide. Use `save_steps` instead of `saves_per_epoch`.")
        example: Any = next(iter(train_dataset if train_dataset is not None else ()), {})
        if data_collator is None and not isinstance(example, Mapping):
            data_collator = default_collate
        super().__init__(model, args, data_collator, train_dataset, eval_dataset, **kwargs)
        self.adaptor, self.teacher_adaptor = adaptor, teacher_adaptor or adaptor
        self.teacher_model = None if teacher_model is None else teacher_model.to(args.device).eval()
        self.batch_postprocessor, self.loss_is_scaled_for_ga = batch_postprocessor, False
        self.add_callback(_Checkpoints(checkpoint_callback))
        if train_dataset is not None:
            with together():
                self._dry_run()

    def _teacher_settings(self) -> dict[str, str]:
        return loaded_teacher_settings(self.teacher_model)

    def _dry_run(self) -> None:
        """Find the widths to project between, and any mistake in the adaptors, before training starts."""
        batch = self._batch(next(iter(self.get_train_dataloader())))
        with inference(self.model):
            self.model.train()  # Some models return a loss only then. Their buffers, such as batch norm's, are kept.
            buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
            student, teacher = read_adaptor(self.adaptor(batch, _call(self.model, batch))), self._teacher_result(batch)
            for name, buffer in buffers.items():
                self.model.get_buffer(name).copy_(buffer)
        if teacher is not None and self.args.hidden_weight:
            pairs = paired(student, teacher, "hidden", self.args)
            attach_projections(self.model, {str(i): (a.shape[-1], b.shape[-1]) for i, (a, b) in enumerate(pairs)})
            join_optimizer(self.model, self.optimizer)
        weighted_terms(self.model, student, teacher, self.args)

    def _batch(self, batch: Any) -> Any:
        return self._prepare_input(batch if self.batch_postprocessor is None else self.batch_postprocessor(batch))

    def _teacher_result(self, batch: Any) -> Found | None:
        if self.teacher_model is None:
            return None
        with torch.no_grad(), self.accelerator.autocast():
            return read_adaptor(self.teacher_adaptor(batch, _call(self.teacher_model, batch)))

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Found]:
        batch = self._batch(inputs)
        teacher, student = self._teacher_result(batch), {}

        def to_terms(module: nn.Module, args: object, outputs: object) -> dict[str, Tensor]:
            # Inside the wrapper's call, so that DDP finds the unused parameters from the loss and not from `outputs`.
            student.update(read_adaptor(self.adaptor(batch, outputs)))
            return weighted_terms(module, student, teacher, self.args)

        with self.model.register_forward_hook(to_terms):
            terms = _call(model, batch)
        loss = torch.stack(list(terms.values())).sum()
        if model.training:
            self._tally.update({name: (term, 1) for name, term in terms.items()})
        if isinstance(batch, Mapping) and "labels" in batch:
            student.setdefault("labels", [batch["labels"]])
        return (loss, student) if return_outputs else loss

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple:
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, found = self.compute_loss(model, inputs, return_outputs=True)
        parts: list[Any] = [() if prediction_loss_only else found.get(key, ()) for key in ("logits", "labels")]
        return loss, *(part[0] if len(part) == 1 else tuple(part) or None for part in parts)

    def _get_num_items_in_batch(self, batch_samples: list, device: torch.device) -> None:
        return None  # An adaptor's losses are means already.

    def floating_point_ops(self, inputs: Any) -> int:
        return super().floating_point_ops(inputs) if isinstance(inputs, Mapping) else 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs.update(self._tally.flush() if "loss" in logs else {})
        super().log(logs, start_time)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        weights = {k: v for k, v in (state_dict or self.model.state_dict()).items() if not k.startswith(PREFIX)}
        if not isinstance(self.model, PreTrainedModel):  # safetensors refuses tied or strided tensors.
            weights = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()}
        super()._save(output_dir, weights)
