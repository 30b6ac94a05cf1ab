"""Sources and targets for an encoder-decoder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.batching.padding import pad, padded_with_mask
from ..losses.functional import IGNORE
from ..types import Packed, Places, Row, to_device
from .packing import packed


def decoder_inputs(labels: Tensor, start_id: int, pad_id: int) -> Tensor:
    """Some models have no method for this, and mBART's starts from the last label, whatever that is."""
    shifted = F.pad(labels[:, :-1], (1, 0), value=start_id)
    return shifted.masked_fill(shifted == IGNORE, pad_id)


@dataclass(frozen=True)
class Seq2SeqLayout:
    """Its `places` also have `encoder_layers`: the source tokens of the rows that have a target."""

    device: torch.device
    pad_id: int
    start_id: int

    def pack(self, rows: Sequence[Row]) -> Packed:
        ids, mask = padded_with_mask([row.input_ids for row in rows], self.pad_id)
        shifted = decoder_inputs(pad([row.labels for row in rows], IGNORE), self.start_id, self.pad_id)
        inputs = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": shifted}
        source_width, width = ids.shape[1], shifted.shape[1]
        result = packed(rows, inputs, [range(i * width, (i + 1) * width) for i in range(len(rows))], width, self.device)
        sources = [
            i * source_width + j for i, row in enumerate(rows) if row.supervised for j in range(len(row.input_ids))
        ]
        encoder = Places(to_device(sources, self.device, torch.long), source_width)
        return replace(result, places={**result.places, "encoder_layers": encoder})
