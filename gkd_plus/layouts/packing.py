"""What the layouts share: from the places of the rows' tokens to a `Packed`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..types import Packed, Places, Row, to_device


def packed(
    rows: Sequence[Row],
    inputs: Mapping[str, Any],
    predictors: Sequence[Sequence[int]],
    length: int,
    device: torch.device,
) -> Packed:
    """`predictors[i][j]` is the position that predicts row i's label j, in the flattened batch of this `length`.

    The targets are found here on the host. Finding them with a mask on the device would make the host wait for it.
    """
    targets = [(i, j) for i, row in enumerate(rows) for j in row.supervised]
    table = [[rows[i].labels[j] for i, j in targets], [i for i, _ in targets], [predictors[i][j] for i, j in targets]]
    labels, owners, places = to_device(torch.tensor(table, dtype=torch.long), device)
    moved = {key: to_device(value, device) if isinstance(value, Tensor) else value for key, value in inputs.items()}
    return Packed(rows, moved, labels, owners, {"layers": Places(places, length)})


def predictors_from(start: int, row: Row) -> range:
    """For a causal row whose first token is at `start`. Each token is predicted by the one before it."""
    return range(start - 1, start - 1 + len(row.labels))
