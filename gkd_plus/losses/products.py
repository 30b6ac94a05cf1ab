"""The vocabulary-size matrix products of the head loss.

On a CPU they go through oneDNN, which cannot write into a buffer. It gets the head in tiles, whose results stay in the
processor's cache until they are copied.
"""

import torch
from torch import Tensor

from ..core._onednn import onednn_linear, suits_onednn

_TILE = 2048


def _tiles(weight: Tensor) -> list[slice]:
    return [slice(start, start + _TILE) for start in range(0, len(weight), _TILE)]


def project(hidden: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """`hidden @ weight.T + bias`, written to `out`."""
    if not (suits_onednn(weight) and suits_onednn(hidden)):
        return torch.mm(hidden, weight.T, out=out) if bias is None else torch.addmm(bias, hidden, weight.T, out=out)
    for tile in _tiles(weight):
        out[:, tile] = onednn_linear(hidden, weight[tile], None if bias is None else bias[tile])
    return out


def project_back(gradient: Tensor, weight: Tensor) -> Tensor:
    """`gradient @ weight`."""
    if not (suits_onednn(weight) and suits_onednn(gradient)):
        return gradient @ weight
    total = gradient.new_zeros(len(gradient), weight.shape[1])
    for tile in _tiles(weight):
        total += onednn_linear(gradient[:, tile], weight[tile].T, None)
    return total


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, where `total` may be wider than the factors. In fp16 the product itself could overflow."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.dtype == torch.float16:
        total.addmm_(a.float(), b.float())
    else:
        total += a @ b
