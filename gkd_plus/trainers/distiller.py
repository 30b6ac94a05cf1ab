"""The training side of every token-level trainer: batches, loss and logs."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor

from .._compat import keep_quantized_layout
from ..data.collator import RowCollator
from ..data.layouts import Batch, CausalLayout, Row
from ..data.loader import rank_loader
from ..data.prepare import is_prepared
from ..distributed import rank, summed, together, world_size
from ..generation.sampling import Ids, Sampling
from ..models.hidden import HiddenMatch
from ..models.projections import join_optimizer
from ..models.tying import untie_replaced_layers
from ..runs.saving import StudentSaving
from ..setup.launch import stop_unless_finite, uses_fsdp
from ..setup.models import build_teacher
from ..setup.plan import Plan, layer_maps
from ..tally import Tally
from ..teachers.cached import CachedTeacher
from .objective import Objective, Weights
from .window import build_window, collate

_TIMES = ("time/generate", "time/teacher", "time/student")


class Distiller(StudentSaving):
    """A mixin for a `Trainer`. Until `_start_distilling` is called, training and evaluation are that trainer's own."""

    _objective: Objective | None = None
    teacher_model: Any = None

    def _start_distilling(self: Any, plan: Plan, layout: CausalLayout) -> None:
        args = self.args
        self._plan, self._layout, self._tally = plan, layout, Tally()
        self.loss_is_scaled_for_ga = True
        self.beta = args.beta
        self.model.generation_config.eos_token_id = plan.compatibility.stop_ids or None
        if uses_fsdp(args):
            untie_replaced_layers(self.model)
        teacher = self._teacher = build_teacher(plan, self.model, layout, self.accelerator)
        self.teacher_model = teacher and teacher.model
        for model in filter(None, (self.model, self.teacher_model)):
            keep_quantized_layout(model)
        hidden = None
        if args.hidden_weight and plan.teacher is not None:
            hidden = HiddenMatch(
                self.model, plan.teacher.config, layer_maps(args), args.hidden_loss, args.hidden_normalize
            )
            join_optimizer(self.model, self.optimizer)
        self._objective = Objective(self.model, teacher, layout, hidden)

    def _splits(self: Any) -> list[tuple[str, Any, Sampling | None]]:
        """Each data set, and how the teacher samples its completions if it does."""
        evals = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"eval": self.eval_dataset}
        train = ("train", self.train_dataset, self._sampling() if getattr(self, "seq_kd", False) else None)
        return [
            split for split in (train, *((name, data, None) for name, data in evals.items())) if split[1] is not None
        ]

    def _row_reader(self: Any, dataset: Any) -> Callable[[int], list[Row]]:
        dataset, collator = self._usable_columns(dataset, "data")
        return lambda index: self._layout.rows(collator([dataset[index]]))

    def _check_cache(self: Any) -> None:
        if isinstance(self._teacher, CachedTeacher):
            with together():
                for name, dataset, sampling in self._splits():
                    own = range(rank(), len(dataset), world_size()) if hasattr(dataset, "__len__") else ()
                    read = self._row_reader(dataset)
                    self._teacher.require(((i, row) for i in own for row in read(i)), name, sampling)

    def _usable_columns(self: Any, dataset: Any, description: str) -> tuple[Any, Callable]:
        if isinstance(self.data_collator, RowCollator):
            return dataset, self.data_collator
        if isinstance(dataset, Dataset):
            return self._remove_unused_columns(dataset, description), self.data_collator
        return dataset, self._get_collator_with_removed_columns(self.data_collator, description)

    def _get_dataloader(
        self: Any,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        if self._objective is None:
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training, dataloader_key)  # type: ignore[misc]
        if type(self.data_collator) is RowCollator and not is_prepared(dataset):
            dataset = self._plan.prepare(dataset, "train" if is_training else "eval")
        dataset, collator = self._usable_columns(dataset, description)
        sampler = sampler_fn(dataset) if is_training and sampler_fn else None
        return rank_loader(dataset, collator, batch_size, sampler, self.args)

    def _sources(self, count: int) -> list[str]:
        return ["dataset"] * count

    def _complete(self, source: str, prompts: Ids) -> Ids:
        raise NotImplementedError

    def get_batch_samples(
        self: Any, epoch_iterator: Iterator, num_batches: int, device: torch.device
    ) -> tuple[list, Any]:
        """Generation happens here, so that the token count that normalises the loss is the real one."""
        if self._objective is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)  # type: ignore[misc]
        with together():
            batches = list(islice(epoch_iterator, num_batches))
            for batch in batches:
                self._layout.rows(batch)  # A collator's mistake must end all ranks before any of them generates.
        if not batches:
            return [], None
        with self._tally.timing("time/generate", device):
            batches = build_window(batches, self._sources(len(batches)), self._layout, self._complete, self._tally)
        for name in _TIMES:
            self._tally.add(name, 0)
        counts = [self._objective.token_counts(batch) for batch in batches]
        totals = summed([sum(count[stack] for count in counts) for stack in counts[0]])
        self._window_counts = dict(zip(counts[0], totals, strict=True))
        return batches, torch.tensor(int(totals[0]), device=device)

    def _weights(self: Any) -> Weights:
        args = self.args
        if self._teacher is None:
            return Weights(args.divergence_spec(), 0.0, args.ce_weight or 1.0, 0.0)
        return Weights(args.divergence_spec(self.beta), args.distill_weight, args.ce_weight, args.hidden_weight)

    def _aligned(self: Any, inputs: Batch) -> Batch:
        """A batch from any collator, laid out for scoring."""
        if "own_sample" not in inputs and self._layout.is_plain(inputs):
            inputs = collate(self._layout, self._layout.rows(inputs))
        return self._prepare_inputs(inputs)

    def compute_loss(
        self: Any, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """This rank's share of the step's mean loss, times the number of ranks, since gradients are averaged."""
        if self._objective is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)  # type: ignore[misc]
        batch = self._aligned(inputs)
        counts = self._objective.token_counts(batch)
        if num_items_in_batch is not None:
            totals = getattr(self, "_window_counts", counts) | {"layers": float(num_items_in_batch)}
            counts = {stack: total / world_size() for stack, total in totals.items()}
        loss, _ = self._objective(model, batch, self._weights(), counts, self._tally)
        if num_items_in_batch is not None:
            stop_unless_finite(loss, self.state.global_step + 1)
        return (loss, self._plain_outputs(model, inputs)) if return_outputs else loss

    def _plain_outputs(self: Any, model: Any, inputs: Batch) -> Any:
        """The student's ordinary outputs, whose logits line up with `inputs["labels"]`."""
        kwargs, _ = self._layout.model_inputs(inputs, as_given=True)
        return model(**self._prepare_inputs(kwargs), use_cache=False)

    def training_step(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self._objective is None:
            return super().training_step(*args, **kwargs)  # type: ignore[misc]
        teacher_before = self._tally.sums["time/teacher"][0]
        with self._tally.timing("time/student", self.args.device):
            loss = super().training_step(*args, **kwargs)  # type: ignore[misc]
        self._tally.add("time/student", teacher_before - self._tally.sums["time/teacher"][0], 0)
        return loss

    def log(self: Any, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._objective is not None and "loss" in logs:
            logs.update(self._tally.flush())
        super().log(logs, start_time)  # type: ignore[misc]
