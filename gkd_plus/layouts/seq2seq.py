"""Sources and targets for an encoder-decoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..data.batching.padding import pad, padded_with_mask
from ..losses.functional import IGNORE
from ..types import Packed, Places, Row, to_device
from .packing import packed


@dataclass(frozen=True)
class Seq2SeqLayout:
    """Its `places` also have `encoder_layers`: the source tokens of the rows that have a target."""

    device: torch.device
    pad_id: int
    decoder_inputs: Callable[..., Tensor]  # The model's `prepare_decoder_input_ids_from_labels`.

    def pack(self, rows: Sequence[Row]) -> Packed:
        ids, mask = padded_with_mask([row.input_ids for row in rows], self.pad_id)
        shifted = self.decoder_inputs(labels=pad([row.labels for row in rows], IGNORE))
        inputs = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": shifted}
        source_width, width = ids.shape[1], shifted.shape[1]
        result = packed(rows, inputs, [range(i * width, (i + 1) * width) for i in range(len(rows))], width, self.device)
        sources = [
            i * source_width + j for i, row in enumerate(rows) if row.supervised for j in range(len(row.input_ids))
        ]
        encoder = Places(to_device(sources, self.device, torch.long), source_width)
        return replace(result, places={**result.places, "encoder_layers": encoder})
