"""Lets a model whose layers carry a state from token to token take rows that lie end to end.

A mixer is the part of a layer in which tokens meet: attention, a convolution or a recurrence. It is known by its taking
a cache. It gets the rows side by side, so its state starts anew in each. The rest of the layer never sees padding.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ...core._compat import tree_map
from ...data.batching.padding import pad
from ...types import to_device
from ..layers import repeated_layers
from .row_attention import ROWS, RowByRow, RowMask, rows_behind


class _SideBySide:
    """A mixer's `forward`. It makes one call for all rows, so that sharded ranks stay in step."""

    def __init__(self, forward: Callable[..., Any], attention_too: bool) -> None:
        self.forward, self.attention_too = forward, attention_too

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mask = next((each for each in (*args, *kwargs.values()) if isinstance(each, RowMask)), None)
        rows = mask.rows if mask else kwargs.get(ROWS) or rows_behind(kwargs.get("attention_mask"))
        if rows is None or (mask and not self.attention_too):
            return self.forward(*args, **kwargs)
        kwargs.pop(ROWS, None)
        states = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        spread, back = _indices(rows, states.device)

        def side_by_side(given: object) -> object:
            if isinstance(given, RowMask):
                own = given.for_length(spread.shape[1])
                return own if own is None else own.expand(len(spread), -1, -1, -1)
            if isinstance(given, Tensor) and given.shape[:2] == (1, len(back)):
                return given[0].index_select(0, spread.flatten().to(given.device)).unflatten(0, spread.shape)
            if isinstance(given, Tensor) and given.shape == (1, len(back) + 1):  # Sparse attention counts the tokens.
                return given[:, : spread.shape[1] + 1].repeat(len(spread), 1)
            return given

        def end_to_end(made: object) -> object:
            if isinstance(made, Tensor) and made.shape[:2] == spread.shape:
                return made.flatten(0, 1).index_select(0, back.to(made.device))[None]
            return made

        return tree_map(end_to_end, self.forward(*tree_map(side_by_side, args), **tree_map(side_by_side, kwargs)))


@lru_cache(maxsize=4)
def _indices(rows: RowByRow, device: torch.device) -> tuple[Tensor, Tensor]:
    """The sequence's token for each place in `[rows, longest]`, and a place there for each of the sequence's tokens."""
    spread = pad(rows.places(), 0)
    own = [range(rows.shared, rows.shared + length) for length in rows.rest]
    back = [*range(rows.shared), *(index * spread.shape[1] + i for index, row in enumerate(own) for i in row)]
    return to_device(spread, device), to_device(back, device, torch.long)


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
    for mixer in mixers(model):
        own = mixer.forward.forward if isinstance(mixer.forward, _SideBySide) else mixer.forward
        mixer.forward = _SideBySide(own, attention_too)
