"""Measures the memory that a model needs for each token, by running it with no gradient.

Whatever a backward pass keeps is the result of some operator, so their sum bounds it. A real backward pass would
disturb DDP, ZeRO and FSDP, which expect it to be part of a step.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..core._compat import TorchDispatchMode, tree_leaves
from ..models.layers import repeated_layers
from ..types import Row


@dataclass(frozen=True)
class Footprint:
    """Bytes for each token."""

    layers: float  # What all the layers make.
    largest_layer: float
    between_layers: float  # All the layers' inputs, which is what activation checkpointing keeps.
    outside_layers: float

    def in_training(self, checkpointing: bool) -> float:
        layers = self.between_layers + 2 * self.largest_layer if checkpointing else self.layers
        # If a model makes its own logits, they lie outside its layers, and the loss holds their gradient in fp32.
        return layers + 4 * self.outside_layers

    def in_scoring(self) -> float:
        return self.largest_layer + self.outside_layers


class _Allocations(TorchDispatchMode):
    """Adds up the new tensors. The flat ones are left out, since those are gathered weights."""

    def __init__(self) -> None:
        super().__init__()
        self.total = self.inputs = self._at_entry = 0
        self.by_layer: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = {_address(each) for each in tree_leaves((args, kwargs))}
        new = [each for each in tree_leaves(result) if _address(each) and _address(each) not in given]
        self.total += sum(each.nbytes for each in new if each.dim() > 1)
        return result

    def enter(self, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self.inputs += next((each.nbytes for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)), 0)
        self._at_entry = self.total

    def leave(self, layer: nn.Module, args: object, output: object) -> None:
        self.by_layer.append(self.total - self._at_entry)

    def sizes(self) -> tuple[int, int, int, int]:
        """As the fields of a `Footprint`."""
        return sum(self.by_layer), max(self.by_layer, default=0), self.inputs, self.total - sum(self.by_layer)


def _address(value: object) -> int:
    is_plain = isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    return value.untyped_storage().data_ptr() if is_plain and isinstance(value, Tensor) else 0


def footprint(model: nn.Module, run: Callable[[list[Row]], object], row: Row) -> Footprint:
    """What a second copy of `row` adds when `run` gives it to `model`. If that is sharded, all ranks must call this."""
    row = replace(row, labels=row.input_ids, collated=None)  # With a loss on every token, no opening is shared.
    run([row])  # The first call makes its own checks.
    one, two = (_allocated(model, run, [row] * count) for count in (1, 2))
    return Footprint(*(max(0, more - less) / row.size for less, more in zip(one, two, strict=True)))


def _allocated(model: nn.Module, run: Callable[[list[Row]], object], rows: list[Row]) -> tuple[int, ...]:
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # A layer that ran here would never be compiled.
        allocations = stack.enter_context(_Allocations())
        for layer in repeated_layers(model):
            stack.enter_context(layer.register_forward_pre_hook(allocations.enter, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(allocations.leave))
        run(rows)
    return allocations.sizes()
