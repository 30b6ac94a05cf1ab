"""Attention for rows that lie end to end, registered with transformers under names of ours.

A model asks transformers for a mask for each kind of its layers, and hands that to their attention. For rows that lie
end to end it gets a `RowMask`, which holds the rows and the window that was asked for. Any other call is served as if
the model still had its own attention.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from ...core._compat import attention_name, viewed_tensor
from ...types import to_device


class AttentionName(str):
    """It finds our function in transformers' tables, by its hash, and yet equals the name of the one that it wraps.

    Some models compare the name to learn what kind of mask to make: MiniMax-M3 would otherwise attend densely.
    Unpickling a model that holds it imports this module, which registers the functions.
    """

    __hash__ = str.__hash__

    @property
    def base(self) -> str:
        return "eager" if "eager" in self else "sdpa"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (str(self), self.base)

    def __ne__(self, other: object) -> bool:
        return not self == other


NAMES = {name.base: name for name in map(AttentionName, ("gkd_plus_rows", "gkd_plus_eager_rows"))}
ROWS = "flat_rows"  # The keyword under which a model's layers get the rows.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_QUERIES_AT_ONCE = 1024  # Where a row needs a mask, this keeps it from growing with the square of the row's length.
_BY_PLACE = ("attention_chunk_size", "attn_temperature_tuning")  # Llama 4's. They begin far beyond any probe.
_sdpa = AttentionInterface()["sdpa"]


class RowMask:
    """It is no tensor, so a model that would change its mask raises an error, and is not silently wrong."""

    def __init__(self, rows: "RowByRow", base: str, **asked: Any) -> None:
        self.rows, self.base, self.asked = rows, base, asked
        self.window: int | None = asked.get("local_size")

    def __getitem__(self, index: tuple[slice, ...]) -> "RowMask":
        """Gemma 4 slices it, and leaves all of it unless it is asked for the last logits alone."""
        if any(part.start or part.stop or part.step for part in index):
            raise NotImplementedError("its layers cut their mask")
        return self

    def for_length(self, length: int) -> Tensor | None:
        """What the model's own attention would get for one row."""
        sizes = {"batch_size": 1, "q_length": length, "kv_length": length}
        return AttentionMaskInterface()[self.base](**self.asked | sizes)


class RowByRow:
    """For a sequence that holds `shared` tokens with which every row opens, and then the `rest` of each row.

    Given one long sequence, SDPA would attend over the square of its length, so this runs it on each row in turn. It
    only splits and joins tensors, so its gradient does not depend on the timing of threads.
    """

    def __init__(self, shared: int, rest: list[int]) -> None:
        self.shared, self.rest = shared, rest

    def places(self) -> list[list[int]]:
        """Where in the sequence each row's tokens lie."""
        ends = accumulate(self.rest, initial=self.shared)
        return [[*range(self.shared), *range(start, end)] for start, end in pairwise(ends)]

    def tokens(self, rows: list[list[int]], first_position: int) -> list[list[int]]:
        """The sequence's ids and their positions, from each row's ids."""
        ids = rows[0][: self.shared] + [token for row in rows for token in row[self.shared :]]
        positions = [*range(self.shared), *(i for row in rows for i in range(self.shared, len(row)))]
        return [ids, [first_position + i for i in positions]]

    def inputs(self, rows: list[list[int]], device: torch.device, first_position: int = 0) -> dict[str, Any]:
        """The arguments for a model."""
        input_ids, position_ids = to_device(torch.tensor(self.tokens(rows, first_position)), device)[:, None]
        mask = torch.ones(input_ids.shape, dtype=torch.bool, device=device)
        vars(mask)[ROWS] = self  # transformers hands this very tensor to `_mask`, since it has nothing to convert.
        return {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": mask, ROWS: self}

    def attend(self, module: nn.Module, states: list[Tensor], mask: RowMask, **options: Any) -> Tensor:
        """From queries, keys and values as `[1, heads, tokens, width]`, to `[1, tokens, heads, width]`."""
        opening, *rows = zip(*(each.split([self.shared, *self.rest], dim=2) for each in states), strict=True)
        outputs = []
        with for_changing_lengths(states[0].device):
            for index, row in enumerate(rows):
                whole = [torch.cat(parts, dim=2) for parts in zip(opening, row, strict=True)] if self.shared else row
                output = _attend_in_row(module, *whole, mask=mask, options=options)
                outputs.append(output[:, self.shared :] if index else output)
        return torch.cat(outputs, dim=1)


def _attend_in_row(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *, mask: RowMask, options: dict[str, Any]
) -> Tensor:
    length, own = query.shape[2], _own_attention(mask.base, module)
    window = mask.window or length
    if mask.base == "sdpa" and length <= window:
        return own(module, query, key, value, None, **options)[0]
    outputs = []
    for start in range(0, length, _QUERIES_AT_ONCE):
        end, first = min(length, start + _QUERIES_AT_ONCE), max(0, start - window + 1)
        barred = query.new_full((1, 1, end - start, end - first), torch.finfo(query.dtype).min)
        added = barred.triu(start - first + 1) + barred.tril(start - first - window)
        seen = key[:, :, first:end], value[:, :, first:end]
        outputs.append(own(module, query[:, :, start:end], *seen, added, **options)[0])
    return torch.cat(outputs, dim=1)


def _own_attention(base: str, module: nn.Module) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """Each family defines its eager attention, with any sinks or soft cap, beside its layers."""
    if base == "sdpa":
        return _sdpa
    files = (vars(sys.modules[kind.__module__]) for kind in type(module).__mro__)
    return next(file["eager_attention_forward"] for file in files if "eager_attention_forward" in file)


def base_attention(config: PreTrainedConfig) -> str:
    """The name of the model's own attention, whether or not ours has taken its place."""
    name = attention_name(config.get_text_config(decoder=True))
    return name.base if isinstance(name, AttentionName) else name


def for_changing_lengths(device: torch.device) -> AbstractContextManager[object]:
    """cuDNN's attention builds a graph for every new length, so SDPA is kept from choosing it."""
    return sdpa_kernel(_WITHOUT_CUDNN) if device.type == "cuda" else nullcontext()


def mark_mask_again(model: nn.Module, args: object, inputs: dict[str, Any]) -> None:
    """A hook for the whole model, since whatever moves its inputs may have copied the mask."""
    if ROWS in inputs:
        vars(inputs["attention_mask"])[ROWS] = inputs[ROWS]


def rows_behind(mask: object) -> RowByRow | None:
    """Those whose `inputs` had this mask."""
    return getattr(viewed_tensor(mask), ROWS, None) if isinstance(mask, Tensor) else None


def _mask(base: str, attention_mask: Tensor | None = None, **asked: Any) -> Tensor | RowMask | None:
    if (rows := rows_behind(attention_mask)) is not None:
        return RowMask(rows, base, **asked)
    return AttentionMaskInterface()[base](attention_mask=attention_mask, **asked)


@torch.compiler.disable
def _attend(
    base: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | RowMask | None,
    *more: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    rows = options.pop(ROWS, None)
    if not isinstance(attention_mask, RowMask):
        if rows is not None:
            raise NotImplementedError("its attention does not get the mask that transformers makes")
        return _own_attention(base, module)(module, query, key, value, attention_mask, *more, **options)
    options.pop("position_ids", None)  # Only flash attention reads them.
    if by_token := [name for name, each in options.items() if isinstance(each, Tensor) and each.dim() > 1]:
        raise NotImplementedError(f"its attention also takes `{by_token[0]}`")
    config = attention_mask.asked["config"]
    if more or any(getattr(config, name, None) for name in _BY_PLACE):
        raise NotImplementedError("its attention depends on a token's place in the whole sequence")
    return attention_mask.rows.attend(module, [query, key, value], attention_mask, **options), None


for _base, _name in NAMES.items():
    AttentionInterface.register(_name, partial(_attend, _base))
    AttentionMaskInterface.register(_name, partial(_mask, _base))
