"""A cache whose tensors keep their shapes and addresses, for attention, convolutions and recurrences alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from ..core._compat import DynamicSparseLayer, StaticSparseLayer

_STATES = ("conv_states", "recurrent_states", "compressed_states", "compression_tails")


@dataclass(frozen=True)
class Slot:
    """One tensor of a cache. Keys and values are `[rows, heads, tokens, width]`, and a state is `[rows, ...]`."""

    layer: int
    name: str
    index: int | str | None = None  # A layer may have several states of one name. Keys and values have none.

    @property
    def by_column(self) -> bool:
        return self.index is None

    def shape(self, like: Tensor, rows: int, room: int) -> torch.Size:
        if self.by_column:
            return torch.Size([rows, like.shape[1], room, like.shape[3]])
        has_tokens = self.name == "compressed_states"  # Sparse attention's index has an entry for each, at most.
        return torch.Size([rows, room if has_tokens else like.shape[1], *like.shape[2:]])

    def fill(self, empty: Tensor, given: Tensor, columns: int) -> None:
        if self.by_column:
            given = given[:, :, :columns]
            empty[: len(given), :, columns - given.shape[2] : columns] = given  # A window has kept only the latest.
        else:
            empty[: len(given), : given.shape[1]] = given[:, : empty.shape[1]]


class _FixedLayer(LinearAttentionLayer, StaticSparseLayer):
    """All rows write their keys into one `column`. A layer with a window keeps them all, and its mask hides the old."""

    def __init__(self, room: int, column: Tensor, states: int) -> None:
        StaticSparseLayer.__init__(self, max_cache_len=room)
        LinearAttentionLayer.__init__(self, states)
        self.column, self.is_initialized = column, True
        self.cumulative_length_linear = torch.zeros_like(column[0])
        for flags in (self.has_previous_state, self.is_conv_states_initialized, self.is_recurrent_states_initialized):
            flags.update(dict.fromkeys(flags, True))

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.column, key_states.to(self.keys.dtype))
        self.values.index_copy_(2, self.column, value_states.to(self.values.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self.column[0]

    def get_max_length(self) -> int:
        return self.max_cache_len


def fixed_cache(tensors: dict[Slot, Tensor], room: int, column: Tensor) -> Cache:
    states = 1 + max((slot.index for slot in tensors if isinstance(slot.index, int)), default=0)
    layers = [_FixedLayer(room, column, states) for _ in range(1 + max(slot.layer for slot in tensors))]
    for slot, tensor in tensors.items():
        if slot.by_column:
            setattr(layers[slot.layer], slot.name, tensor)
        else:
            getattr(layers[slot.layer], slot.name)[slot.index] = tensor
        if slot.name == "conv_states":
            layers[slot.layer].conv_kernel_size[slot.index] = tensor.shape[-1]
    return Cache(layers=layers)


def can_be_fixed(kind: type) -> bool:
    """Whether a cache's layer of this class holds nothing but keys, values and states."""
    return issubclass(kind, LinearAttentionLayer) or kind in (
        DynamicLayer,
        DynamicSlidingWindowLayer,
        DynamicSparseLayer,
    )


def tensors_in(cache: Cache) -> Iterator[tuple[Slot, Tensor]]:
    for number, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None:
            yield from ((Slot(number, name), getattr(layer, name)) for name in ("keys", "values"))
        for name in _STATES:
            states = getattr(layer, name, {}).items()
            yield from ((Slot(number, name, index), state) for index, state in states if state is not None)
