"""How a trainer's data sets become rows."""

from collections.abc import Callable
from dataclasses import replace

import torch
from datasets import Dataset
from torch.utils.data import DataLoader, Sampler

from ...config.encoders import encoder_of, prepared_rows
from ...config.plan import Plan
from ...data.batching.batches import Tensors
from ...data.batching.collator import RowCollator, RowReader
from ...data.batching.lazy_batch import Batch, rows_of
from ...data.batching.loader import rank_loader
from ...data.prepare import Rows, is_prepared, longest
from ...types import Row
from .base import HasStep, hook


class RowHooks(HasStep):
    _given_rows: tuple[Rows, Rows] | None = None  # For a resume under other data rules.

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

    @hook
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
