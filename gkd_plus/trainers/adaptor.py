"""Training and distillation of any `nn.Module`, described by adaptors."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..config.declaring import option, refuse_first
from ..config.options import DivergenceOptions, HiddenOptions, TeacherNameOptions
from ..config.plain_teachers import plain_teachers
from ..config.safe_config import SafeConfig
from ..config.teacher_entries import TeacherEntry
from ..core._compat import keep_columns
from ..core.distributed import note, together
from ..core.launch import refuse_data_parallel, student_is_sharded
from ..data.prepare import Rows
from ..losses.logits import LOGITS_LOSSES
from ..models.loading.compatibility import describe
from ..models.loading.kinds import saved_class
from ..models.loading.weights import load_every_weight, loading_kwargs
from ..models.projections import PREFIX, attach_projections, join_optimizer
from ..models.replica import inference
from ..runs.publishing import Publishing
from ..runs.record import loaded_teacher_settings
from ..runs.stopping import Stopping
from ..terms.adaptor import WEIGHTS, AdaptorTerms, Found, read_adaptor
from ..wiring.unused_options import OF_A_CONFIG, WITH_MSE, WITHOUT_A_TEACHER, unused_options

Adaptor = Callable[[Any, Any], Mapping[str, Any]]
Model = nn.Module | str | Path
_ROLES = ("student", "teacher", "teachers")


@dataclass
class AdaptorConfig(HiddenOptions, TeacherNameOptions, DivergenceOptions, SafeConfig, TrainingArguments):
    """`TrainingArguments`, plus the options in `docs/reference/options.md`."""

    remove_unused_columns: bool = option(False, "Off by default, because an adaptor may read any column.")
    task_weight: float = option(1.0, "Weight of the sum of the adaptor's `losses`.", 0)
    logits_loss: str | None = option(
        None,
        "`softmax` or `sigmoid`, for the divergence over classes or of each label, or `mse`. Default: as suits the "
        "models' `problem_type`, and `mse` for one logit.",
        choices=(None, *LOGITS_LOSSES),
    )
    hidden_layer_weights: list[float] | None = option(None, "One for each pair of the layer map. Default: all are 1.")
    attention_weight: float = option(0.0, "Weight of the mean squared error between attention maps.", 0)
    attention_layer_map: dict[str, int] | str | None = option(None, "`hidden_layer_map` for `attention`.")
    attention_layer_weights: list[float] | None = option(None, "`hidden_layer_weights` for `attention`.")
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


def _is_by_role(batch: Any) -> bool:
    return isinstance(batch, Mapping) and "student" in batch and ("teacher" in batch or "teachers" in batch)


def _own_batch(batch: Any, teacher: int | None = None) -> tuple[Any, Any]:
    """What the student or that teacher is called with, and what its adaptor sees."""
    if not _is_by_role(batch):
        return batch, batch
    own = (
        batch["student"] if teacher is None else batch["teacher"] if "teacher" in batch else batch["teachers"][teacher]
    )
    return own, {k: v for k, v in batch.items() if k not in _ROLES} | dict(own) if isinstance(own, Mapping) else own


def _parameters(model: nn.Module) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def _loaded(entry: TeacherEntry) -> nn.Module:
    if isinstance(entry.model, nn.Module):
        return entry.model
    name, kwargs = str(entry.model), loading_kwargs(entry.init_kwargs)
    return load_every_weight(saved_class(describe(name, kwargs).config), name, **kwargs)


class AdaptorTrainer(Publishing, Stopping, Trainer):
    """`Trainer` for any module. A dict batch is passed as `model(**batch)` and a tuple as `model(*batch)`.

    A batch `{"student": ..., "teacher": ...}` gives each model its own. Its other keys go only to the adaptors.

    Args:
        adaptor: `adaptor(batch, outputs)` returns a dict with any of `losses`, `logits`, `logits_mask`, `hidden`,
            `attention`, `inputs_mask` (for those two) and `labels` (for `compute_metrics`).
        teacher_model: a module, the name of a transformers model, or a list of those. Each rank holds all of them.
        teacher_adaptor: one for all teachers, or a list. By default it is the student's.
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
        teacher_model: Model | Sequence[Model] | None = None,
        teacher_adaptor: Adaptor | Sequence[Adaptor] | None = None,
        batch_postprocessor: Callable[[Any], Any] | None = None,
        checkpoint_callback: Callable[..., None] | None = None,
        **kwargs: Any,
    ) -> None:
        args = AdaptorConfig.of(args)
        refuse_data_parallel(args)
        entries = self._teacher_entries(args, teacher_model)
        for message in unused_options(args, OF_A_CONFIG + WITHOUT_A_TEACHER * (not entries)):
            note(message)
        adaptors = teacher_adaptor if isinstance(teacher_adaptor, Sequence) else [teacher_adaptor] * len(entries)
        refusals = {
            "AdaptorTrainer does not support a sharded student. Launch it with DDP.": student_is_sharded(args),
            "A stream has no epochs to divide. Use `save_steps` instead of `saves_per_epoch`.": args.saves_per_epoch
            and not hasattr(train_dataset, "__len__"),
            "The adaptor gives the losses, so `label_smoothing_factor` and `compute_loss_func` cannot apply. Compute "
            "yours in the adaptor.": args.label_smoothing_factor or kwargs.get("compute_loss_func"),
            "The teacher is the student itself, so it can teach nothing. Give a copy.": any(
                entry.model is model for entry in entries
            ),
            "Give one `teacher_adaptor`, or one for each teacher.": len(adaptors) != len(entries),
        }
        refuse_first(refusals)
        example: Any = next(iter(train_dataset if train_dataset is not None else ()), {})
        if data_collator is None and (not isinstance(example, Mapping) or _is_by_role(example)):
            data_collator = default_collate
        super().__init__(model, args, data_collator, train_dataset, eval_dataset, **kwargs)
        with together():
            self.teachers = [_loaded(entry).to(args.device) for entry in entries]
        self.teacher_model = next(iter(self.teachers), None)
        self.adaptor, self.teacher_adaptors = adaptor, [each or adaptor for each in adaptors]
        weights = [1.0 if entry.weight is None else entry.weight for entry in entries]
        student, *teachers = (getattr(each, "config", None) for each in (model, *self.teachers))
        self._terms = AdaptorTerms(args, student, teachers, [weight / sum(weights) for weight in weights])
        keep_columns(self, [*_ROLES, *(name for teacher in self.teachers for name in _parameters(teacher))])
        self.batch_postprocessor, self.loss_is_scaled_for_ga = batch_postprocessor, False
        self.add_callback(_Checkpoints(checkpoint_callback))
        if train_dataset is not None:
            with together():
                self._dry_run()

    def _teacher_entries(self, args: AdaptorConfig, given: object) -> list[TeacherEntry]:
        return plain_teachers(args, given)

    def _teacher_settings(self) -> dict[str, str]:
        return loaded_teacher_settings(nn.ModuleList(self.teachers) if self.teachers[1:] else self.teacher_model)

    def _dry_run(self) -> None:
        """Find the widths to project between, and any mistake in the adaptors, before training starts."""
        batch = self._batch(next(iter(self.get_train_dataloader())))
        (inputs, seen), teachers = _own_batch(batch), self._teachers_results(batch)
        with inference(self.model):
            self.model.train()  # Some models return a loss only then. Their buffers, such as batch norm's, are kept.
            buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
            student = read_adaptor(self.adaptor(seen, self._call(self.model, inputs)))
            for name, buffer in buffers.items():
                self.model.get_buffer(name).copy_(buffer)
        if self.args.hidden_weight and teachers:
            for number, teacher in enumerate(teachers):
                pairs = self._terms.paired_layers("hidden", student, number, teacher)
                attach_projections(self.model, {name: (a.shape[-1], b.shape[-1]) for name, (a, b) in pairs.items()})
            join_optimizer(self.model, self.optimizer)
        terms = self._terms(self.model, student, teachers)
        if "divergence" in terms and {self._terms.logits_loss_for(each) for each in student["logits"]} == {"mse"}:
            for message in unused_options(self.args, WITH_MSE):
                note(message)

    def _batch(self, batch: Any) -> Any:
        return self._prepare_input(batch if self.batch_postprocessor is None else self.batch_postprocessor(batch))

    def _call(self, model: nn.Module, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            return model(*batch) if isinstance(batch, list | tuple) else model(batch)
        if self.args.remove_unused_columns:  # The batch then has what any of the models takes.
            taken = _parameters(self.accelerator.unwrap_model(model))
            batch = {name: value for name, value in batch.items() if name in taken or "kwargs" in taken}
        return model(**batch)

    def _teachers_results(self, batch: Any) -> list[Found]:
        results = []
        for number, (teacher, adaptor) in enumerate(zip(self.teachers, self.teacher_adaptors, strict=True)):
            inputs, seen = _own_batch(batch, number)
            with inference(teacher), self.accelerator.autocast():
                results.append(read_adaptor(adaptor(seen, self._call(teacher, inputs))))
        return results

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Found]:
        batch = self._batch(inputs)
        (inputs, seen), teachers, student = _own_batch(batch), self._teachers_results(batch), {}

        def to_terms(module: nn.Module, args: object, outputs: object) -> dict[str, Tensor]:
            # Inside the wrapper's call, so that DDP finds the unused parameters from the loss and not from `outputs`.
            student.update(read_adaptor(self.adaptor(seen, outputs)))
            return self._terms(module, student, teachers)

        with self.model.register_forward_hook(to_terms):
            terms = self._call(model, inputs)
        loss = torch.stack([getattr(self.args, f"{WEIGHTS[name]}_weight") * term for name, term in terms.items()]).sum()
        if model.training:
            self._tally.update({name: (term, 1) for name, term in terms.items()})
        if isinstance(seen, Mapping) and "labels" in seen:
            student.setdefault("labels", [seen["labels"]])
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
