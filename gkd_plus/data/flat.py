"""Padding-free batches for torch's own attention.

Given rows laid end to end, SDPA would attend over the square of their total length. Here the mask is an index instead:
attention alone gathers the rows side by side, and every other layer sees no padding. An unsupervised prefix that all
rows have, such as a system prompt, is stored and computed once.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..losses.functional import IGNORE

# These hand a ready mask to SDPA untouched. Each is tested against a padded batch.
MODEL_TYPES = ("gemma", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")


def takes_row_index(config: Any) -> bool:
    windowed = getattr(config, "sliding_window", None) is not None  # A ready mask would override the window.
    return config.model_type in MODEL_TYPES and config._attn_implementation == "sdpa" and not windowed


class RowIndex(Tensor):
    """`[1, 2, rows, length]`: each padded position's place in the flat sequence, then the way back.

    It takes over the SDPA call that it is passed to, as torch's `CausalBias` does. Being an integer tensor, it is
    refused by anything that takes it for a mask.
    """

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return super().__torch_function__(func, types, args, kwargs)
        places, back = kwargs["attn_mask"].as_subclass(Tensor)[0]
        side_by_side = (x[0].transpose(0, 1)[places].transpose(1, 2) for x in args)
        output = func(*side_by_side, **kwargs | {"attn_mask": None, "is_causal": True})
        return output.transpose(1, 2).flatten(0, 1)[back.flatten()[: args[0].shape[2]]].transpose(0, 1)[None]


def flatten(ids: Tensor, real: Tensor, targets: Tensor, row_index: bool) -> tuple[dict[str, Any], Tensor]:
    """Model inputs and targets of shape `[1, tokens]` for a right-padded batch."""
    columns = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    shared = ((ids == ids[:1]) & real & (targets == IGNORE)).all(0).cumprod(0).bool() & row_index
    kept = real.clone()
    kept[1:] &= ~shared
    inputs: dict[str, Any] = {"input_ids": ids[kept][None], "position_ids": columns[kept][None]}
    if row_index and inputs["input_ids"].numel() > 1:
        places = torch.where(shared, columns, kept.flatten().cumsum(0).view_as(ids) - 1).clamp(min=0)
        back = kept.flatten().logical_not().argsort(stable=True).view_as(ids)
        inputs["attention_mask"] = torch.stack([places, back])[None].as_subclass(RowIndex)
    else:
        # Flash attention would otherwise look for the rows in every layer, and in some models not at all.
        lengths = kept.sum(1)
        ends, longest = F.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
        inputs |= {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": longest, "max_length_k": longest}
    return inputs, targets[kept][None]
