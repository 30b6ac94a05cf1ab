"""The one class that hands `Trainer`'s hooks to a `Step`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial, wraps
from itertools import islice
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from transformers import GenerationConfig, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from transformers.utils import ModelOutput

from .._compat import shadowed
from ..data.batches import BOOKKEEPING, Tensors
from ..data.collator import RowCollator, RowReader
from ..data.lazy_batch import Batch, rows_of
from ..data.loader import rank_loader
from ..data.prepare import Rows, is_prepared, longest
from ..distributed import gather_rows, gathered, note, reshard, together, world_size
from ..evaluation.loss import LossEvaluation
from ..evaluation.sampler import EvaluationSampler
from ..evaluation.samples import SampleEvaluation
from ..layouts.collated import media_keys, refuse_to_sample_media
from ..models.dropout import no_dropout_in_config
from ..models.projections import join_optimizer
from ..models.tying import without_peft
from ..report.alignment import AlignmentWatch
from ..report.collapse import CollapseWatch
from ..runs.progress import use_progress_bar
from ..runs.record import column_settings
from ..runs.saving import StudentSaving
from ..runs.stopping import Stopping
from ..setup.encoders import as_teacher_sees, encoder_of, note_shared_prompts, prepared_rows, teachers_checks
from ..setup.metric_checks import check_best_metric, check_own_metrics, check_rewards
from ..setup.models import export_of
from ..setup.parts import Parts, Schedule
from ..setup.plan import Plan
from ..setup.sampling import generation_kwargs
from ..setup.teachers import teacher_settings
from ..step import Step, Window
from ..teachers.cached import CachedTeacher, splits_of
from ..types import Row, count_targets
from .slots import in_slots, without_slots

P = ParamSpec("P")
R = TypeVar("R")


def _hook(method: Callable[Concatenate["Bridge", P], R]) -> Callable[Concatenate["Bridge", P], R]:
    """A bridge that was never connected, as in `SFTTrainer` without a teacher, leaves the hook to its base class."""

    @wraps(method)
    def dispatch(self: "Bridge", /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self.has_step:
            return method(self, *args, **kwargs)
        return getattr(super(Bridge, self), method.__name__)(*args, **kwargs)

    return dispatch


@dataclass
class _AfterUpdate(TrainerCallback):
    step: Step

    def on_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self.step.after_update()


@dataclass
class _Evaluation:
    sampler: EvaluationSampler | None
    loss: LossEvaluation
    samples: SampleEvaluation | None


class Bridge(StudentSaving, Stopping):
    """`beta`, `lmbda`, `seq_kd` and `generation_config` are read at every step, so a callback may schedule them."""

    teacher_model: nn.Module | None = None
    beta: float = 0.5
    lmbda: float = 0.0
    seq_kd: bool = False
    generation_config: GenerationConfig | None = None
    tokens_trained_on: int = 0

    _parts: Parts | None = None
    _given_rows: tuple[Rows, Rows] | None = None  # For a resume under other data rules.
    _window: tuple[Tensor, Window] | None = None  # The step's, beside the count of targets that `Trainer` was given.
    _evaluation: _Evaluation | None = None

    @property
    def has_step(self) -> bool:
        return self._parts is not None

    @property
    def distillation_parts(self) -> Parts:
        if self._parts is None:
            raise AttributeError("Without a teacher this is TRL's own trainer, which has no step.")
        self._parts.follow(self._schedule())
        return self._parts

    @property
    def distillation_step(self) -> Step:
        """Its rollout, layout, teacher and terms may be replaced or wrapped before training."""
        return self.distillation_parts.step

    def _schedule(self) -> Schedule:
        return Schedule(self.beta, self.lmbda, self.seq_kd, self.generation_config)

    def _connect(self, parts: Parts) -> None:
        plan = parts.plan
        self._parts, self.teacher_model, self.beta = parts, parts.teacher_model, plan.args.beta
        self.loss_is_scaled_for_ga, self._tally = True, parts.step.tally
        if plan.generation is not None:
            self.lmbda, self.seq_kd = plan.generation.lmbda if plan.has_teacher else 0.0, plan.generation.seq_kd
            self.temperature, self.generation_kwargs = plan.generation.temperature, generation_kwargs(plan)
            self.generation_config = parts.sampling.config
        self._read_from = [
            info.name for info in (plan.student, *(each.info for each in plan.teachers)) if info is not None
        ]
        join_optimizer(self.model, self.optimizer)
        self._export = export_of(plan)
        self._watches: list[CollapseWatch | AlignmentWatch] = [CollapseWatch(), AlignmentWatch()]
        self.add_callback(_AfterUpdate(parts.step))
        use_progress_bar(self, lambda: self.tokens_trained_on, self._export.metrics)
        check_own_metrics(plan, self.eval_dataset if isinstance(self.data_collator, RowCollator) else None)
        if parts.learning is not None and parts.learning.rewards is not None:
            parts.learning.rewards.trainer_state = lambda: self.state
            check_rewards(plan, self.train_dataset if isinstance(self.data_collator, RowCollator) else None)
        for planned, teacher in zip(plan.teachers, parts.teachers, strict=True):
            if isinstance(teacher, CachedTeacher):
                sampling = parts.sampling if self.seq_kd else None
                splits = splits_of(self.train_dataset, self.eval_dataset, self.row_reader(), sampling)
                teacher.require(plan.splits_for(planned, splits), as_teacher_sees(plan, planned))

    @_hook
    def _teacher_settings(self) -> dict[str, str]:
        plan = self.distillation_parts.plan
        columns = [name for check in teachers_checks(plan) for name in check.columns]
        return teacher_settings(plan) | column_settings(self.train_dataset, columns)

    @_hook
    def _save_parts(self, checkpoint: Path) -> None:
        self.distillation_parts.save(checkpoint, self.state.global_step, self.args.should_save)

    @_hook
    def _load_parts(self, checkpoint: Path) -> None:
        self.distillation_parts.load(checkpoint)

    # Rows

    def _encode(self, plan: Plan, train: Rows, held_out: Rows) -> tuple[RowCollator, Rows, Rows]:
        self._given_rows = train, held_out
        train, held_out = prepared_rows(plan, train, "train"), prepared_rows(plan, held_out, "eval")
        plan.longest_prompt = longest(train, "prompt_ids") if isinstance(train, Dataset) else None
        return RowCollator(encoder_of(plan, training=False), plan.batches), train, held_out

    def _follow_data_rules(self, rules: int) -> None:
        before = self.args.data_rules
        super()._follow_data_rules(rules)
        if self.args.data_rules != before and self._given_rows is not None:
            self._encode_again(*self._given_rows)

    def _encode_again(self, train: Rows, held_out: Rows) -> None:
        parts = self.distillation_parts
        self.data_collator, self.train_dataset, self.eval_dataset = self._encode(parts.plan, train, held_out)
        if parts.sampled is not None:
            parts.sampled.sampling = replace(parts.sampling, max_length=self.data_collator.encoder.budget.total)

    def row_reader(self) -> RowReader:
        collator = self.data_collator
        if not isinstance(collator, RowCollator):
            collator = self._get_collator_with_removed_columns(collator, "data")
        return RowReader(collator, self.distillation_parts.plan.batches)

    def _rows(self, batch: Tensors) -> list[Row]:
        return rows_of(batch, self.distillation_parts.plan.batches)

    @_hook
    def _get_dataloader(
        self,
        dataset: Rows,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Rows], Sampler | None] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> DataLoader:
        if type(self.data_collator) is RowCollator and not is_prepared(dataset):
            dataset = prepared_rows(self.distillation_parts.plan, dataset, "train" if is_training else "eval")
        # A sampler that groups by length would take a source's own `length` column for a count of tokens.
        tokens = (
            dataset.select_columns("input_ids") if isinstance(dataset, Dataset) and is_prepared(dataset) else dataset
        )
        sampler = sampler_fn(tokens) if is_training and sampler_fn else None
        return rank_loader(dataset, self.row_reader(), batch_size, sampler, self.args, is_training)

    def _prepare_inputs(self, inputs: Tensors) -> Tensors:
        prepare = super()._prepare_inputs
        return inputs.mapped(prepare) if isinstance(inputs, Batch) else prepare(inputs)

    def floating_point_ops(self, inputs: Tensors) -> int:
        if isinstance(inputs, Batch) and inputs.rows:
            inputs = {"input_ids": torch.empty(sum(len(row.input_ids) for row in inputs.rows), device="meta")}
        return super().floating_point_ops(inputs)

    # Training

    @_hook
    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        if not self._may_log_more():
            check_best_metric(self.distillation_parts.plan, self.eval_dataset)
        note_shared_prompts(self.distillation_parts.plan, self.train_dataset, self.eval_dataset)
        # The filter reads every micro-batch's loss from the device, and the guard leaves it nothing to find.
        with shadowed(self.args, "logging_nan_inf_filter", False):
            return super().train(*args, **kwargs)

    @_hook
    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        with nullcontext() if self.distillation_parts.by_tokens is None else in_slots(self):
            super()._run_epoch(*args, **kwargs)

    def _may_log_more(self) -> bool:
        """Whether any code of the user's could add names to an evaluation's results."""
        owners = [self, *self.callback_handler.callbacks, *self.distillation_step.terms]
        ours = ("gkd_plus.", "transformers.", "trl.")
        return self.compute_metrics is not None or not all(type(each).__module__.startswith(ours) for each in owners)

    @_hook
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
        window = parts.step.prepare(batches, self.state.global_step)
        targets = torch.full((), window.targets, device=device)
        self._window = targets, window
        self._observe(window)
        self.tokens_trained_on += window.tokens
        return [Batch.of(rows, parts.plan.batches) for rows in window.batches], targets

    def _leaves_rows_alone(self) -> bool:
        """Whether no code of the user's stands between a step's rows and their loss."""
        names = "get_batch_samples", "training_step", "_prepare_inputs", "_prepare_input", "compute_loss"
        methods = {name: without_slots(getattr(self, name)) for name in names}
        ours = all(getattr(method, "__func__", None) is getattr(Bridge, name) for name, method in methods.items())
        return ours and type(self.data_collator) is RowCollator

    def _observe(self, window: Window) -> None:
        self.distillation_parts.log_samples(window)

    @_hook
    def _micro_batch(self, model: nn.Module, inputs: Tensors, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        step = self.distillation_step
        still = getattr(self.args, "disable_dropout", False) and self.distillation_parts.plan.generation is not None
        only_fillers = isinstance(inputs, Batch) and {row.source for row in inputs.rows} == {"filler"}
        with step.stopwatch.timing("student"), no_dropout_in_config(self.model.config) if still else nullcontext():
            loss = super()._micro_batch(model, inputs, num_items_in_batch)
        return loss.nan_to_num(0.0) if only_fillers else loss  # A subclass's mean over no targets is NaN.

    @_hook
    def compute_loss(
        self,
        model: nn.Module,
        inputs: Tensors,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor | tuple[Tensor, ModelOutput]:
        """This rank's share of the step's mean loss, times the number of ranks, since gradients are averaged."""
        rows = self._rows(inputs)
        if self._evaluation is not None and num_items_in_batch is None:
            loss = self._evaluation.loss.loss(model, rows)
        else:
            loss = self.distillation_step.loss(model, rows, self._counts(rows, num_items_in_batch))
        return (loss, self._plain_outputs(model, inputs)) if return_outputs else loss

    def _counts(self, rows: list[Row], targets: Tensor | int | None) -> list[float] | None:
        if targets is None:
            return None
        if self._window is not None and targets is self._window[0]:
            return self._window[1].counts
        # A caller's own number of targets. Every term is scaled as they are.
        scale = float(targets) / world_size() / max(1, count_targets(rows))
        return [term.count(rows) * scale for term in self.distillation_step.terms]

    def _plain_outputs(self, model: nn.Module, inputs: Tensors) -> ModelOutput:
        """The student's ordinary outputs, whose logits line up with `inputs["labels"]`."""
        keys = [key for key in ("input_ids", "attention_mask") if key in inputs]
        if "position_ids" in inputs or media_keys(self._rows(inputs)[0], without_peft(self.model)):
            keys = [key for key in inputs if key not in BOOKKEEPING]
        given = dict(self._prepare_inputs({key: inputs[key] for key in keys}))
        if (eyes := self.distillation_parts.plan.student.eyes) is not None:
            images = [row.images for row in self._rows(inputs)]
            given |= eyes.inputs(images, given["input_ids"], without_peft(self.model).dtype)
        outputs = model(**given, use_cache=False)
        outputs["logits"] = outputs["logits"][:, -inputs["input_ids"].shape[1] :]  # Without a tuned prompt's.
        return outputs

    @_hook
    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or ("train_runtime" in logs and self.state.global_step > self._globalstep_last_logged):
            self._add_to_log(logs)
        for watch in self._watches:
            for warning in watch.observe(self.state.global_step, logs):
                note(warning)
        super().log(logs, start_time)

    def _add_to_log(self, logs: dict[str, float]) -> None:
        logs.update(self.distillation_step.tally.flush() | self.distillation_step.stopwatch.flush())

    # Evaluation

    def evaluation_sampler(self, batches: Iterable[Tensors]) -> EvaluationSampler | None:
        """For those of an evaluation set. All ranks must call this."""
        parts = self.distillation_parts
        samples = parts.plan.options.eval_generate or getattr(self.args, "predict_with_generate", False)
        with together():
            rows = (row for batch in (batches if samples else ()) for row in self._rows(batch))
            own = max((len(row.last_answer) for row in rows), default=0)
        return parts.evaluation_sampler(max(gathered([own])))

    def teachers_sample_metrics(self) -> dict[str, float]:
        """Evaluates the teacher as if it were the student."""
        sampler = self.evaluation_sampler(loader := self.get_eval_dataloader())
        assert sampler is not None
        samples = self.distillation_parts.sample_evaluation(sampler, "teacher")
        for batch in loader:
            samples.add([row for row in self._rows(batch) if row.source != "filler"])
        return samples.finish("teacher", 0, self.run_folder if self.args.should_save else None)

    def _start_evaluation(self, batches: Iterable[Tensors]) -> _Evaluation:
        parts = self.distillation_parts
        sampler, generation = self.evaluation_sampler(batches), parts.plan.generation
        samples = parts.sample_evaluation(sampler) if sampler and generation and generation.eval_generate else None
        return _Evaluation(sampler, parts.loss_evaluation(sampler), samples)

    @_hook
    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        evaluation = self._start_evaluation(dataloader)
        try:
            # With `torch_compile`, `Trainer` would leave a student that has not been trained yet out of FSDP.
            with shadowed(self, "_evaluation", evaluation), shadowed(self.args, "torch_compile", False):
                arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
                output = super().evaluation_loop(*arguments)
        finally:
            reshard(self.model)
        means = evaluation.loss.finish()
        if evaluation.samples is not None:
            folder = self.run_folder if self.args.should_save else None
            measures = evaluation.samples.finish(metric_key_prefix, self.state.global_step, folder)
            means |= {f"sample_{name}": value for name, value in measures.items()}
        # Trainer's own is a mean of batch means. Ours is missing only if a subclass has replaced `prediction_step`.
        if evaluation.loss.has_run:
            output.metrics.pop(f"{metric_key_prefix}_loss", None)
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in means.items()})
        return output

    @_hook
    def prediction_step(
        self, model: nn.Module, inputs: Tensors, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        evaluation, rows = self._evaluation or self._start_evaluation([inputs]), self._rows(inputs)
        real = [row for row in rows if row.source != "filler"]
        self.gather_function = partial(gather_rows, count=len(inputs["input_ids"]) if real else 0)
        with torch.no_grad(), self.compute_loss_context_manager(), shadowed(self, "_evaluation", evaluation):
            if evaluation.samples is not None:
                evaluation.samples.add(real)
            rows = evaluation.loss.prepare(rows)
            loss = self.compute_loss(model, self._prepare_inputs(Batch.of(rows, self.distillation_parts.plan.batches)))
            assert isinstance(loss, Tensor)
            evaluation.loss.record(loss, rows)
            return (loss, None, None) if prediction_loss_only else (loss, *self._predictions(model, inputs))

    def _predictions(self, model: nn.Module, inputs: Tensors) -> tuple[Tensor, Tensor]:
        return self._plain_outputs(model, inputs)["logits"], self._prepare_input(inputs["labels"])
