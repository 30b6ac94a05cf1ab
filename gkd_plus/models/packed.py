"""A linear layer for decoding on a CPU.

For a handful of rows, `torch.mm` spends much of its time rearranging the weight, at every token. oneDNN can do that
once.
"""

import torch
from torch import Tensor, nn

from .._compat import has_forward_hooks, has_onednn_linear, onednn_linear, onednn_weight

_TYPICAL_ROWS = 16


class _PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = onednn_weight(linear.weight.data.contiguous(), _TYPICAL_ROWS), linear.bias

    def forward(self, hidden: Tensor) -> Tensor:
        return onednn_linear(hidden.float(), self.weight, self.bias)


def for_few_rows(linear: nn.Linear) -> nn.Module:
    """For inference only. Where torch lacks the operators, the layer stays as it is."""
    suits = linear.weight.is_cpu and linear.weight.dtype == torch.float32 and not has_forward_hooks(linear)
    return _PackedLinear(linear) if suits and has_onednn_linear() else linear
