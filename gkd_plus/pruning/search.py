"""Chooses among the shapes of one size, by the loss that each has before any training."""

from collections.abc import Sequence
from functools import cache

import torch
from transformers import PreTrainedModel

from ..models.fast.onednn import use_onednn
from ..models.replica import inference
from ..types import Row
from .importance import measure
from .shapes import Shape, shape_of
from .slicing import sliced

_FOR_THE_LOSS = 8  # One row in so many.


def prune(teacher: PreTrainedModel, shapes: Sequence[Shape], rows: Sequence[Row]) -> PreTrainedModel:
    """It starts from the most even shape, and moves to a neighbour for as long as that has a lower loss."""
    found, whole = measure(teacher, rows), shape_of(teacher.config)

    @cache
    def loss(shape: Shape) -> float:
        use_onednn(model := sliced(found, shape))
        return _loss(model, rows[::_FOR_THE_LOSS])

    def evenness(shape: Shape) -> float:
        return min(getattr(shape, name) / getattr(whole, name) for name in ("layers", "hidden", "heads", "mlp"))

    best = max(shapes, key=evenness)
    while shapes[1:] and (better := min([best, *_neighbours(best, shapes)], key=loss)) != best:
        best = better
    return sliced(found, best)


def _neighbours(shape: Shape, shapes: Sequence[Shape]) -> list[Shape]:
    """For the depth, the hidden width and the heads: the next smaller and the next larger shape."""
    found = []
    for name, fixed in (("layers", ("hidden", "heads")), ("hidden", ("layers", "heads")), ("heads", ("layers",))):
        alike = [each for each in shapes if all(getattr(each, x) == getattr(shape, x) for x in fixed)]
        for sign in (1, -1):
            steps = {each: sign * (getattr(each, name) - getattr(shape, name)) for each in alike}
            further = [each for each in alike if steps[each] > 0]
            found += sorted(further, key=lambda x: (abs(x.hidden - shape.hidden), steps[x], -x.groups))[:1]
    return found


def _loss(model: PreTrainedModel, rows: Sequence[Row]) -> float:
    """On the answers, or on all of a row that has none."""
    losses = []
    with inference(model):
        for row in rows:
            ids = torch.tensor([row.input_ids], device=model.device)
            labels = torch.tensor([row.labels], device=model.device) if row.supervised else ids
            losses.append(model(input_ids=ids, labels=labels, use_cache=False).loss)
    return float(torch.stack(losses).mean().nan_to_num(torch.inf))
