"""Rounds a weight exactly as an export does."""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

BLOCK = 32  # So many neighbouring inputs share a scale. The usual 128 does not divide the widths of many small models.
HF_TYPES = ("int4", "int8")
GRIDS = (*HF_TYPES, "q4_0")
Grid = Callable[[Tensor], Tensor]  # From a weight `[outputs, inputs]` to the one that is served.


def grid_of(name: str) -> Grid:
    return _q4_0 if name == "q4_0" else partial(_compressed, hf_scheme(name))


def _q4_0(weight: Tensor) -> Tensor:
    """llama.cpp's: a block's largest value becomes -8 steps, and the step is then stored in fp16."""
    blocks = weight.float().reshape(-1, BLOCK)
    step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    levels = (blocks * step.reciprocal().masked_fill_(step == 0, 0)).add_(8.5).trunc_().clamp_(max=15)
    return levels.sub_(8).mul_(step.half()).view(weight.shape).to(weight.dtype)


@cache
def hf_scheme(name: str) -> Any:
    """compressed-tensors' description of it. Activations stay as they are."""
    if find_spec("compressed_tensors") is None:
        raise ValueError(f"`{name}` needs compressed-tensors. Install the `export` extra.")
    from compressed_tensors.quantization import QuantizationArgs

    scales = {"strategy": "group", "group_size": BLOCK} if name == "int4" else {"strategy": "channel"}
    return QuantizationArgs(num_bits=int(name[-1]), type="int", symmetric=True, **scales)


def hf_scales(scheme: Any, weight: Tensor) -> Tensor:
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = weight.reshape(len(weight), -1, scheme.group_size or weight.shape[1])
    return calculate_qparams(groups.amin(-1), groups.amax(-1), scheme)[0].to(weight.dtype)  # type: ignore[no-any-return]


def _compressed(scheme: Any, weight: Tensor) -> Tensor:
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    scales = hf_scales(scheme, weight)
    return fake_quantize(weight, scales, torch.zeros_like(scales), scheme)  # type: ignore[no-any-return]
