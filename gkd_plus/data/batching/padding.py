"""Token ids of unequal lengths as one tensor."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def pad(rows: Sequence[Sequence[int]], value: int, left: bool = False, multiple: int | None = None) -> Tensor:
    """The result is at least one position wide."""
    tensors = [torch.tensor(row or [value], dtype=torch.long) for row in rows]
    padded = pad_sequence(tensors, batch_first=True, padding_value=value, padding_side="left" if left else "right")
    more = -padded.shape[1] % (multiple or 1)
    return F.pad(padded, (more, 0) if left else (0, more), value=value)


def padded_with_mask(
    rows: Sequence[Sequence[int]], value: int, left: bool = False, multiple: int | None = None
) -> tuple[Tensor, Tensor]:
    return pad(rows, value, left, multiple), pad([[1] * len(row) for row in rows], 0, left, multiple)
