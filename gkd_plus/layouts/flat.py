"""Rows laid end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from os.path import commonprefix
from typing import Any

import torch
from transformers import PreTrainedModel

from ..models.fast.row_attention import attention_inputs
from ..models.fast.varlen import attends_in_one_call, rows_attention
from ..types import Packed, Row
from .packing import packed, predictors_from


@dataclass(frozen=True)
class FlatLayout:
    """For a model that finds the rows by itself, as flash attention does."""

    device: torch.device

    def pack(self, rows: Sequence[Row]) -> Packed:
        shared, boundaries = self._boundaries(rows)
        lengths = [len(row.input_ids) - shared for row in rows]
        ids = rows[0].input_ids[:shared] + [token for row in rows for token in row.input_ids[shared:]]
        positions = [*range(shared), *(i for row in rows for i in range(shared, len(row.input_ids)))]
        inputs = {"input_ids": torch.tensor([ids]), "position_ids": torch.tensor([positions])}
        predictors = [predictors_from(start, row) for start, row in zip(accumulate([0, *lengths]), rows, strict=False)]
        return packed(rows, inputs | boundaries, predictors, len(ids), self.device)

    def _boundaries(self, rows: Sequence[Row]) -> tuple[int, dict[str, Any]]:
        """How many opening tokens are stored once for all the rows, and the inputs that show attention the rows."""
        # Flash attention would otherwise look for the rows in every layer, and in some models not at all.
        lengths = [len(row.input_ids) for row in rows]
        ends, longest = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), max(lengths)
        return 0, {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": longest, "max_length_k": longest}


@dataclass(frozen=True)
class SharedPrefixLayout(FlatLayout):
    """For a model with row attention. An opening that all rows have, such as a system prompt, is computed once."""

    model: PreTrainedModel | None = None  # Without one, the rows attend one by one.

    def _boundaries(self, rows: Sequence[Row]) -> tuple[int, dict[str, Any]]:
        # The position that predicts a row's first target must be the row's own.
        openings = [row.input_ids[: row.supervised[0] - 1 if row.supervised else -1] for row in rows]
        shared = len(commonprefix(openings)) if len(rows) > 1 else 0  # type: ignore[type-var]
        one_call = self.model is not None and attends_in_one_call(self.model)
        attention = rows_attention(shared, [len(row.input_ids) for row in rows], one_call, self.device)
        return attention.shared, attention_inputs(attention)
