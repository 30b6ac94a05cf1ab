"""A trainer's training loop, handed to the step."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.trainer_utils import TrainOutput
from transformers.utils import ModelOutput

from ...config.plan import Plan
from ...core._compat import shadowed
from ...core.distributed import note, together, world_size
from ...data.batching.batches import Tensors
from ...data.batching.collator import RowCollator
from ...data.batching.grouping import regrouped
from ...data.batching.lazy_batch import Batch
from ...evaluation.checks import check_best_metric, check_own_metrics, check_rewards, note_shared_prompts
from ...generation.of_plan import generation_kwargs
from ...layouts.collated import refuse_to_sample_media
from ...metrics.text import behaviour
from ...models.dropout import no_dropout_in_config
from ...models.projections import join_optimizer
from ...models.tying import without_peft
from ...report.alignment import AlignmentWatch
from ...report.collapse import CollapseWatch
from ...runs.progress import use_progress_bar
from ...step import Step, Window
from ...teachers.cache.reader import require_cached_rows, splits_of
from ...types import Row, count_targets
from ...wiring.cold_start import cold_step, is_cold
from ...wiring.parts import build_parts, loaded_with
from ..student import export_of, ready_student
from .base import hook
from .evaluation import EvaluationHooks
from .slots import in_slots, without_slots


@dataclass
class _AfterUpdate(TrainerCallback):
    step: Step

    def on_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self.step.after_update()


class Bridge(EvaluationHooks):
    _window: tuple[Tensor, Window] | None = None  # The step's, beside the count of targets that `Trainer` was given.

    def _connect(self, plan: Plan, router_weight: float = 0.0) -> None:
        """Builds the step. All ranks must call this, once `Trainer` has the student."""
        ready_student(plan, self.model)
        loaded = replace(loaded_with(plan, self.model, self.accelerator), trainer_state=lambda: self.state)
        parts = build_parts(plan, loaded, router_weight)
        self._parts, self.teacher_model, self.beta = parts, parts.teacher_model, plan.args.beta
        self.loss_is_scaled_for_ga, self._tally = True, parts.step.tally
        if plan.generation is not None:
            self.lmbda, self.seq_kd = plan.generation.lmbda if plan.has_teacher else 0.0, plan.generation.seq_kd
            self.temperature, self.generation_kwargs = plan.generation.temperature, generation_kwargs(plan)
            self.generation_config = parts.sampling.config
        self._read_from = [info.name for info in (plan.student, *(each.info for each in plan.sources)) if info]
        join_optimizer(self.model, self.optimizer)
        self._export = export_of(plan)
        self._watches: list[CollapseWatch | AlignmentWatch] = [CollapseWatch(), AlignmentWatch()]
        self.add_callback(_AfterUpdate(parts.step))
        use_progress_bar(self, lambda: self.tokens_trained_on, self._export.metrics)
        if isinstance(self.data_collator, RowCollator):
            check_own_metrics(plan, self.eval_dataset)
            check_rewards(plan, self.train_dataset)
        data, sampling = (self.train_dataset, self.eval_dataset), parts.sampling if self.seq_kd else None
        require_cached_rows(plan, parts.step.teacher, lambda: splits_of(*data, self.row_reader(), sampling))

    @hook
    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        if not self._may_log_more():
            check_best_metric(self.distillation_parts.plan, self.eval_dataset)
        note_shared_prompts(self.distillation_parts.plan, self.train_dataset, self.eval_dataset)
        # The filter reads every micro-batch's loss from the device, and the guard leaves it nothing to find.
        with shadowed(self.args, "logging_nan_inf_filter", False):
            return super().train(*args, **kwargs)

    @hook
    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        with nullcontext() if self.distillation_step.grouping is regrouped else in_slots(self):
            super()._run_epoch(*args, **kwargs)

    def _may_log_more(self) -> bool:
        """Whether any code of the user's could add names to an evaluation's results."""
        owners = [self, *self.callback_handler.callbacks, *self.distillation_step.terms]
        ours = ("gkd_plus.", "transformers.", "trl.")
        return self.compute_metrics is not None or not all(type(each).__module__.startswith(ours) for each in owners)

    @hook
    def get_batch_samples(
        self, epoch_iterator: Iterator[Tensors], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | None]:
        """Sampling happens here, so that the count of targets that normalises the loss is the real one."""
        parts = self.distillation_parts
        with together():  # A collator's mistake must end all ranks before any of them samples.
            batches = [self._rows(batch) for batch in islice(epoch_iterator, num_batches)]
            for rows in batches if self.lmbda or self.seq_kd else ():
                refuse_to_sample_media(rows, without_peft(self.model))
        if not batches:
            return [], None
        parts.step.rows_are_final = self._leaves_rows_alone()
        window = self._current_step().prepare(batches, self.state.global_step)
        targets = torch.full((), window.targets, device=device)
        self._window = targets, window
        self._observe(window)
        self.tokens_trained_on += window.tokens
        return [Batch.of(rows, parts.plan.batches) for rows in window.batches], targets

    def _current_step(self) -> Step:
        parts = self.distillation_parts
        if parts.sampled is not None and is_cold(parts.plan.options, self.state):
            return cold_step(parts.step, parts.sampled)
        return parts.step

    def _leaves_rows_alone(self) -> bool:
        """Whether no code of the user's stands between a step's rows and their loss."""
        names = "get_batch_samples", "training_step", "_prepare_inputs", "_prepare_input", "compute_loss"
        methods = {name: without_slots(getattr(self, name)) for name in names}
        ours = all(getattr(method, "__func__", None) is getattr(Bridge, name) for name, method in methods.items())
        return ours and type(self.data_collator) is RowCollator

    def _observe(self, window: Window) -> None:
        """Logs how the samples that the student trains on behave, which is where a collapse shows first."""
        parts = self.distillation_parts
        rows = [row for batch in window.batches for row in batch if row.source == "student" and self.lmbda]
        measures = [behaviour([row.labels[i] for i in row.supervised], parts.sampling.stop_ids) for row in rows]
        for name in ("stop_rate", "length", "repetition") if self.lmbda else ():
            parts.step.tally.add(f"sample_{name}", sum(each[name] for each in measures), len(rows))

    @hook
    def _micro_batch(self, model: nn.Module, inputs: Tensors, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        step = self.distillation_step
        still = getattr(self.args, "disable_dropout", False) and self.distillation_parts.plan.generation is not None
        only_fillers = isinstance(inputs, Batch) and {row.source for row in inputs.rows} == {"filler"}
        with step.stopwatch.timing("student"), no_dropout_in_config(self.model.config) if still else nullcontext():
            loss = super()._micro_batch(model, inputs, num_items_in_batch)
        return loss.nan_to_num(0.0) if only_fillers else loss  # A subclass's mean over no targets is NaN.

    @hook
    def compute_loss(
        self,
        model: nn.Module,
        inputs: Tensors,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor | tuple[Tensor, ModelOutput]:
        """This rank's share of the step's mean loss, times the number of ranks, since gradients are averaged."""
        rows = self._rows(inputs)
        if self._evaluating is not None and num_items_in_batch is None:
            loss = self._evaluating[1].loss(model, rows)
        else:
            loss = self._current_step().loss(model, rows, self._counts(rows, num_items_in_batch))
        return (loss, self._plain_outputs(model, inputs)) if return_outputs else loss

    def _counts(self, rows: list[Row], targets: Tensor | int | None) -> list[float] | None:
        if targets is None:
            return None
        if self._window is not None and targets is self._window[0]:
            if rows[0].shared_by != self.distillation_parts.plan.args.sequence_parallel_size:
                raise ValueError("With `sequence_parallel_size`, a subclass must hand its batch on unchanged.")
            return self._window[1].counts
        # A caller's own number of targets. Every term is scaled as they are.
        scale = float(targets) / world_size() / max(1, count_targets(rows))
        return [term.count(rows) * scale for term in self._current_step().terms]

    @hook
    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or ("train_runtime" in logs and self.state.global_step > self._globalstep_last_logged):
            self._add_to_log(logs)
        for watch in self._watches:
            for warning in watch.observe(self.state.global_step, logs):
                note(warning)
        super().log(logs, start_time)

    def _add_to_log(self, logs: dict[str, float]) -> None:
        logs.update(self.distillation_step.tally.flush() | self.distillation_step.stopwatch.flush())
