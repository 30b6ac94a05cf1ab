"""Batches that only their collator knows how to lay out."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..data.batching.batches import BOOKKEEPING, collated_batch, is_sampled
from ..types import Layout, Packed, Row
from .packing import packed


def media_keys(row: Row, model: PreTrainedModel) -> list[str]:
    """The keys of the row's collator that hold images or sound for this model."""
    keys = [key for key in (row.collated.own_keys if row.collated else ()) if "pixel" in key or "input_features" in key]
    return [key for key in keys if key in inspect.signature(type(model).forward).parameters]


def refuse_to_sample_media(rows: Sequence[Row], model: PreTrainedModel) -> None:
    if keys := [key for row in rows for key in media_keys(row, model)]:
        raise ValueError(
            f"The data collator returns `{keys[0]}`, which sampling cannot see. Set `lmbda=0` and `seq_kd=False`."
        )


@dataclass(frozen=True)
class AsCollatedLayout:
    """A batch that has its own positions or images goes to the model as it is. `usual` lays out any other."""

    usual: Layout
    model: PreTrainedModel  # Without any PEFT wrapper.
    device: torch.device

    def pack(self, rows: Sequence[Row]) -> Packed:
        collated = collated_batch(rows)
        if collated is None or is_sampled(rows):
            return self.usual.pack(rows)
        if "position_ids" not in collated.own_keys and not media_keys(rows[0], self.model):
            return self.usual.pack(rows)
        inputs = {key: self._cast(value) for key, value in collated.batch.items() if key not in BOOKKEEPING}
        predictors = [[-1, *row.collated.places] for row in rows if row.collated]
        return packed(rows, inputs, predictors, inputs["input_ids"].shape[1], self.device)

    def _cast(self, value: Tensor) -> Tensor:
        return value.to(self.model.dtype) if isinstance(value, Tensor) and value.is_floating_point() else value
