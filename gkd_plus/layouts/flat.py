"""Rows laid end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from ..models.fast.end_to_end import EndToEnd
from ..types import Packed, Row
from .packing import packed, predictors_from


@dataclass(frozen=True)
class FlatLayout:
    """For a model that finds the rows by itself, as flash attention does."""

    device: torch.device

    def pack(self, rows: Sequence[Row]) -> Packed:
        lengths = [len(row.input_ids) for row in rows]
        ids = [token for row in rows for token in row.input_ids]
        positions = [i for length in lengths for i in range(length)]
        inputs = {"input_ids": torch.tensor([ids]), "position_ids": torch.tensor([positions])}
        # Flash attention would otherwise look for the rows in every layer, and in some models not at all.
        ends, longest = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), max(lengths)
        bounds = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": longest, "max_length_k": longest}
        return packed(rows, inputs | bounds, flat_predictors(rows, lengths), len(ids), self.device)


@dataclass(frozen=True)
class SharedPrefixLayout:
    """For a model that has passed the probe. An opening that all rows have, such as a system prompt, is stored once."""

    model: EndToEnd
    shares: bool = True

    def pack(self, rows: Sequence[Row]) -> Packed:
        # The position that predicts a row's first target must be the row's own.
        openings = [row.input_ids[: row.supervised[0] - 1 if row.supervised else -1] for row in rows if self.shares]
        flat = self.model.rows([len(row.input_ids) for row in rows], openings)
        inputs = self.model.inputs(flat, [row.input_ids for row in rows])
        return packed(rows, inputs, flat_predictors(rows, flat.rest), inputs["input_ids"].shape[1], self.model.device)


def flat_predictors(rows: Sequence[Row], lengths: list[int]) -> list[range]:
    """`lengths` leave out any shared opening."""
    return [predictors_from(start, row) for start, row in zip(accumulate([0, *lengths]), rows, strict=False)]
