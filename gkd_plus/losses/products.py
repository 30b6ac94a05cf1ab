"""The vocabulary-size matrix products of the head loss.

On a CPU a block has only a couple of hundred tokens. At that shape oneDNN, given the head in tiles, is up to twice as
quick as `torch.mm` on the whole head.
"""

import torch
from torch import Tensor

_TILE = 2048
_linear = torch.ops.aten.linear  # ZeRO-3 replaces `F.linear` with a version that cannot reach oneDNN.


def _tiles(weight: Tensor) -> list[slice]:
    if weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return [slice(start, start + _TILE) for start in range(0, len(weight), _TILE)]
    return []


def project(hidden: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """`hidden @ weight.T + bias`, written to `out`."""
    if not (tiles := _tiles(weight)):
        return torch.mm(hidden, weight.T, out=out) if bias is None else torch.addmm(bias, hidden, weight.T, out=out)
    hidden = hidden.detach().to_mkldnn()
    for tile in tiles:
        out[:, tile] = _linear(hidden, weight[tile], None if bias is None else bias[tile]).to_dense()
    return out


def project_back(gradient: Tensor, weight: Tensor) -> Tensor:
    """`gradient @ weight`."""
    if not (tiles := _tiles(weight)):
        return gradient @ weight
    total = gradient.new_zeros(len(gradient), weight.shape[1])
    for tile in tiles:
        total += _linear(gradient[:, tile].to_mkldnn(), weight[tile].T).to_dense()
    return total


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, where `total` may be wider than the factors. In fp16 the product itself could overflow."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.dtype == torch.float16:
        total.addmm_(a.float(), b.float())
    else:
        total += a @ b
