"""Rows side by side, which every causal model can take."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..data.batching.padding import padded_with_mask
from ..types import Packed, Row
from .packing import packed, predictors_from


@dataclass(frozen=True)
class PaddedLayout:
    """Right-padded, so that a row's positions do not depend on its neighbours."""

    device: torch.device
    pad_id: int = 0
    pad_to_multiple_of: int | None = None
    # No real token attends to padding on its right, and with no mask attention takes its causal fast path. Only a
    # model that must leave padding out of something else, such as its balancing loss, needs one.
    with_mask: bool = False
    with_positions: bool = False  # They start again at the padding, which shows each row's length.

    def pack(self, rows: Sequence[Row]) -> Packed:
        ids, mask = padded_with_mask([row.input_ids for row in rows], self.pad_id, multiple=self.pad_to_multiple_of)
        inputs = {"input_ids": ids, "attention_mask": mask} if self.with_mask else {"input_ids": ids}
        width = ids.shape[1]
        if self.with_positions:
            lengths = [len(row.input_ids) for row in rows]
            inputs["position_ids"] = torch.tensor([[*range(length), *range(width - length)] for length in lengths])
        return packed(rows, inputs, [predictors_from(i * width, row) for i, row in enumerate(rows)], width, self.device)
