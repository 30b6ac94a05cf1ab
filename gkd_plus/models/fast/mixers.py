"""Lets a model whose layers carry a state from token to token take rows that lie end to end.

A mixer is the part of a layer in which tokens meet: attention, a convolution or a recurrence. It is known by its taking
a cache. It gets the rows side by side, so its state starts anew in each. The rest of the layer never sees padding.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...core._compat import tree_map
from ...core.distributed import has_zero3_weights
from ...data.batching.padding import pad
from ...types import to_device
from ..layers import repeated_layers
from .row_attention import ROWS, RowByRow, RowMask, rows_behind

_LEAST_SHARE = 0.75  # Of the longest row in its call, which bounds the padding.
_CPU_TOKENS = 512  # In one call, whose work then stays in the processor's cache.


class _SideBySide:
    """A mixer's `forward`. It makes a call for each group of rows of like length."""

    def __init__(self, forward: Callable[..., Any], attention_too: bool, one_call: bool) -> None:
        self.forward, self.attention_too, self.one_call = forward, attention_too, one_call

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mask = next((each for each in (*args, *kwargs.values()) if isinstance(each, RowMask)), None)
        rows = mask.rows if mask else kwargs.get(ROWS) or rows_behind(kwargs.get("attention_mask"))
        if rows is None or (mask and not self.attention_too):
            return self.forward(*args, **kwargs)
        kwargs.pop(ROWS, None)
        states = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        groups, back = _groups(rows, self.one_call, states.device)
        outputs = []
        for places in groups:
            own_args, own_kwargs = tree_map(partial(_spread, places, len(back)), (args, kwargs))
            outputs.append(self.forward(*own_args, **own_kwargs))
        return tree_map(partial(_joined, groups[0].shape, back), *outputs)


def _spread(places: Tensor, tokens: int, given: object) -> object:
    """An argument for the whole sequence, as it would be for a batch of the rows at those `places`."""
    rows, length = places.shape
    if isinstance(given, RowMask):
        own = given.for_length(length)
        return own if own is None else own.expand(rows, -1, -1, -1)
    if isinstance(given, Tensor) and given.shape[:2] == (1, tokens):
        return given[0].index_select(0, places.flatten().to(given.device)).unflatten(0, places.shape)
    if isinstance(given, Tensor) and given.shape == (1, tokens + 1):  # Sparse attention counts the tokens.
        return given[:, : length + 1].repeat(rows, 1)
    return given


def _joined(shape: torch.Size, back: Tensor, first: object, *others: Tensor) -> object:
    """An output of each group, as one for the whole sequence. `shape` is that of the first group."""
    if not isinstance(first, Tensor) or first.shape[:2] != shape:
        return first
    return torch.cat([each.flatten(0, 1) for each in (first, *others)]).index_select(0, back.to(first.device))[None]


@lru_cache(maxsize=4)
def _groups(rows: RowByRow, one_call: bool, device: torch.device) -> tuple[list[Tensor], Tensor]:
    """For each group, the sequence's token at each of `[rows, longest]`. Then each token's place in all groups."""
    groups: list[list[list[int]]] = []
    for row in sorted(rows.places(), key=len, reverse=True):
        longest = len(groups[-1][0]) if groups else math.inf
        has_room = groups and (device.type != "cpu" or longest * (len(groups[-1]) + 1) <= _CPU_TOKENS)
        if groups and (one_call or (has_room and len(row) >= _LEAST_SHARE * longest)):
            groups[-1].append(row)
        else:
            groups.append([row])
    back, start = [0] * (rows.shared + sum(rows.rest)), 0
    for group in groups:
        for row in group:
            for offset, token in enumerate(row):
                back[token] = start + offset  # A shared opening comes from the last row that has it.
            start += len(group[0])
    return [to_device(pad(group, 0), device) for group in groups], to_device(back, device, torch.long)


def mixers(model: nn.Module) -> list[nn.Module]:
    return [mixer for layer in repeated_layers(model) for mixer in _mixers_in(layer)]


def _mixers_in(module: nn.Module) -> Iterator[nn.Module]:
    """The innermost modules with weights that take a cache, unless such a one is the mere helper of an attention."""
    for child in module.children():
        takes_cache = "cache" in inspect.signature(type(child).forward).parameters
        inner = list(_mixers_in(child))
        yield from [child] if takes_cache and (not inner or hasattr(child, "is_causal")) else inner


def lay_side_by_side(model: nn.Module, attention_too: bool) -> None:
    """For good, since activation checkpointing runs the layers again later. Any other call is left as it is."""
    one_call = has_zero3_weights(model)  # ZeRO-3 fetches weights in each call, so all ranks must make as many.
    for mixer in mixers(model):
        own = mixer.forward.forward if isinstance(mixer.forward, _SideBySide) else mixer.forward
        mixer.forward = _SideBySide(own, attention_too, one_call)
