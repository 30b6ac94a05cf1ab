"""Makes a student's linear layers compute with their weights rounded, while the gradient passes straight through."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft import PeftModel
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..core.distributed import full_shape, note
from ..models.fast.lora import is_plain_lora
from ..models.fast.onednn import linear
from ..models.layers import repeated_layers
from .grids import BLOCK, Grid, grid_of

_ROUNDING = "gkd_plus_rounding"  # An attribute of the model, and of each layer that is rounded.


@dataclass
class Rounding:
    """One for all of a model's layers."""

    grid: Grid
    is_on: bool = True


def refuse_unless_roundable(model: PreTrainedModel, name: str) -> None:
    """The model may be a skeleton."""
    for layer in repeated_layers(model):
        for part in layer.modules():
            shapes = [full_shape(each) for each in part.parameters(recurse=False)]
            if type(part) is not nn.Linear and any(len(shape) > 1 for shape in shapes):
                raise ValueError(
                    f"`{name}` rounds plain linear layers, and a {model.config.model_type} model has weights in a "
                    f"{type(part).__name__}. Choose another student, or a format without quantisation."
                )
            if type(part) is nn.Linear and name != "int8" and part.in_features % BLOCK:
                raise ValueError(
                    f"`{name}` needs widths that are multiples of {BLOCK}, and this model has one of "
                    f"{part.in_features}. Use int8, or prune it with `gkd-plus shrink --parameters`."
                )


def rounding_of(module: nn.Module) -> Rounding | None:
    rounding = vars(module).get(_ROUNDING)
    return rounding if rounding is not None and rounding.is_on else None


@contextmanager
def unrounded(model: nn.Module) -> Iterator[None]:
    """For a student that is its own teacher."""
    rounding = rounding_of(model) or Rounding(lambda weight: weight)
    rounding.is_on = False
    try:
        yield
    finally:
        rounding.is_on = True


def train_through(model: PreTrainedModel | PeftModel, name: str) -> None:
    """For good, since activation checkpointing runs the layers again. The head and the embeddings are not rounded."""
    modules: list[Any] = [module for layer in repeated_layers(model) for module in layer.modules()]
    adapted = [module for module in modules if is_plain_lora(module) and type(module) is lora.Linear]
    factors = [each for layer in adapted for each in (*layer.lora_A.values(), *layer.lora_B.values())]
    plain = set(filter(lambda module: isinstance(module, nn.Linear), modules)) - set(factors)
    has_other_adapter = isinstance(model, PeftModel) and (
        not adapted or len(adapted) != sum(hasattr(module, "base_layer") for module in modules)
    )
    if has_other_adapter or any(type(each) is not nn.Linear or hasattr(each, "_hf_hook") for each in plain):
        raise ValueError(
            "`quantization_aware` needs a student on one device that is not quantised yet, with no adapter or with "
            "plain LoRA. Leave out DoRA, `load_in_4bit` and any `device_map`."
        )
    if any(getattr(each, "p", 0) for layer in adapted for each in layer.lora_dropout.values()):
        note(
            "`lora_dropout` has no effect with `quantization_aware`, since the adapter is merged before it is rounded."
        )
    rounding = Rounding(grid_of(name))
    for module in (model, *adapted, *plain):
        vars(module)[_ROUNDING] = rounding
    for modules_of_a_kind, forward in ((plain, _linear), (adapted, _adapted), (factors, _factor)):
        for module in modules_of_a_kind:
            vars(module)["forward"] = partial(forward, module)


def _linear(layer: nn.Linear, x: Tensor, update: Tensor | None = None) -> Tensor:
    if (rounding := rounding_of(layer)) is None:
        return linear(x, layer.weight, layer.bias)
    weight = layer.weight if update is None else layer.weight + update.to(layer.weight.dtype)
    with torch.autocast(x.device.type, enabled=False):
        rounded = _StraightThrough.apply(weight, rounding.grid)
    return linear(x, rounded, layer.bias)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, grid: Grid) -> Tensor:
        return grid(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _adapted(layer: lora.Linear, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The export rounds the merged weight, which is not the rounded base plus the adapter."""
    if rounding_of(layer) is None or not is_plain_lora(layer):
        return lora.Linear.forward(layer, x, *args, **kwargs)
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    with torch.autocast(x.device.type, enabled=False):
        updates = [layer.lora_B[name](None) @ layer.lora_A[name](None) * layer.scaling[name] for name in names]
    return layer.base_layer(x, sum(updates[1:], updates[0]) if updates else None)


def _factor(layer: nn.Linear, x: Tensor | None) -> Tensor:
    """With no input it gives its weight, which under ZeRO-3 is whole only during its own call."""
    return layer.weight.clone() if x is None else F.linear(x, layer.weight)
