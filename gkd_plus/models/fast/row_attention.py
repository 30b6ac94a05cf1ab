"""The attention function that lets a call say how its rows attend, and the plain way for rows that lie end to end."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from ...core._compat import attention_name


class _Name(str):
    """Unpickling a model that holds it imports this module, which registers the function."""


NAME = _Name("gkd_plus_rows")
# These hand their keyword arguments and a ready mask to attention untouched. Each is tested against a padded batch.
MODEL_TYPES = ("gemma", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_sdpa = AttentionInterface()["sdpa"]


class Attention(Protocol):
    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """`[batch, heads, tokens, width]` three times, to `[batch, tokens, heads, width]`."""


class RowByRow:
    """For a sequence that holds `shared` tokens with which every row opens, and then the `rest` of each row.

    Given one long sequence, SDPA would attend over the square of its length, so this runs it on each row in turn. It
    only splits and joins tensors, so its gradient does not depend on the timing of threads.
    """

    def __init__(self, shared: int, rest: list[int]) -> None:
        self.shared, self.rest = shared, rest

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        split = (states.split([self.shared, *self.rest], dim=2) for states in (query, key, value))
        opening, *rows = zip(*split, strict=True)
        outputs = []
        with for_changing_lengths(query.device):
            for index, row in enumerate(rows):
                whole = [torch.cat(parts, dim=2) for parts in zip(opening, row, strict=True)] if self.shared else row
                output, _ = _sdpa(module, *whole, None, **options)
                outputs.append(output[:, self.shared :] if index else output)
        return torch.cat(outputs, dim=1)


def takes_own_attention(config: PreTrainedConfig) -> bool:
    windowed = getattr(config, "sliding_window", None) is not None  # A ready mask would override the window.
    return config.model_type in MODEL_TYPES and not windowed


def suits_row_attention(config: PreTrainedConfig) -> bool:
    return takes_own_attention(config) and attention_name(config) in ("sdpa", NAME)


def use_row_attention(model: PreTrainedModel) -> None:
    """For good, since activation checkpointing runs the layers again later. Any other call gets plain SDPA."""
    model.set_attn_implementation(NAME)


def has_row_attention(model: PreTrainedModel) -> bool:
    return attention_name(model.config) == NAME and suits_row_attention(model.config)


def for_changing_lengths(device: torch.device) -> AbstractContextManager[object]:
    """cuDNN's attention builds a graph for every new length, so SDPA is kept from choosing it."""
    return sdpa_kernel(_WITHOUT_CUDNN) if device.type == "cuda" else nullcontext()


def attention_inputs(attention: Attention) -> dict[str, Any]:
    # A mask of four dimensions stops transformers from building its own. Any other attention would refuse this one.
    return {"attention_mask": torch.empty(1, 1, 0, 0, dtype=torch.long), "own_attention": attention}


@torch.compiler.disable
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    own_attention: Attention | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if own_attention is None:
        return _sdpa(module, query, key, value, attention_mask, **options)
    return own_attention.attend(module, query, key, value, **options), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
