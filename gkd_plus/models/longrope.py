"""Phi-3's longrope changes its frequencies for a whole batch as soon as any row in it is long."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig


def longrope_threshold(config: PreTrainedConfig) -> int | None:
    """The length above which the frequencies change. None for any other kind of positions."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def is_past_longrope(config: PreTrainedConfig, max_length: int | None) -> bool:
    """Whether a row may be long enough to change them."""
    threshold = longrope_threshold(config)
    return threshold is not None and (max_length is None or max_length > threshold)


def choose_frequencies_by_row(model: nn.Module) -> None:
    """From now on each row gets the frequencies that it would get alone. A row starts wherever a position is 0."""
    for module in model.modules():
        if getattr(module, "rope_type", None) == "longrope" and not hasattr(module, "by_row"):
            vars(module)["by_row"] = module.register_forward_hook(_by_row, with_kwargs=True)


def _by_row(
    module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], outputs: tuple[Tensor, Tensor]
) -> tuple[Tensor, ...]:
    positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
    starts = positions == 0
    starts[:, 0] = True
    edges = [*starts.flatten().nonzero()[:, 0].tolist(), positions.numel()]
    rows = [module.forward(args[0], positions.flatten()[None, start:end]) for start, end in pairwise(edges)]
    return tuple(torch.cat([row[i] for row in rows], dim=1).view_as(whole) for i, whole in enumerate(outputs))
