"""Linear layers on a CPU, through oneDNN.

torch sends fp32 products to its BLAS, which on AMD's processors leaves AVX-512 unused. For the handful of rows that
decoding has, BLAS also spends much of its time rearranging the weight, which oneDNN can do once.
`torch.backends.mkldnn.enabled = False` turns all of this off.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core._compat import has_hooks, has_own_forward
from ...core._onednn import onednn_linear, onednn_weight, suits_onednn

_TYPICAL_ROWS = 16
_LEAST_WEIGHTS = 1 << 16  # oneDNN builds a kernel for each new shape, which a smaller layer does not repay.


class _PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = onednn_weight(layer.weight.data.contiguous(), _TYPICAL_ROWS), layer.bias

    def forward(self, hidden: Tensor) -> Tensor:
        return onednn_linear(hidden.float(), self.weight, self.bias)


def for_few_rows(layer: nn.Linear) -> nn.Module:
    """For inference only. Where torch lacks the operators, the layer stays as it is."""
    return _PackedLinear(layer) if suits_onednn(layer.weight) and not has_hooks(layer) else layer


def use_onednn(model: nn.Module) -> None:
    """For the large linear layers of a model that is not sharded. Each call checks whether oneDNN can take it."""
    for layer in model.modules():
        if type(layer) is not nn.Linear or has_own_forward(layer):
            continue
        if suits_onednn(layer.weight) and layer.weight.numel() >= _LEAST_WEIGHTS:
            vars(layer)["forward"] = partial(_linear, layer)


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Inductor takes oneDNN's operator only with a constant weight.
    plain = torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")
    if plain or not (suits_onednn(weight) and suits_onednn(input)):
        return F.linear(input, weight, bias)
    # Autograd forbids changing a view in place if it was made inside a `Function`, so it is made here.
    result = _Linear.apply(input.reshape(-1, input.shape[-1]), weight, bias)
    return result if input.dim() == 2 else result.view(*input.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        for_hidden, for_weight, for_bias = ctx.needs_input_grad
        return (
            _Linear.apply(gradient, weight.T, None) if for_hidden else None,
            gradient.T @ hidden if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
