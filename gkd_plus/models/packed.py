"""A linear layer for decoding on a CPU.

For a handful of rows, `torch.mm` spends much of its time rearranging the weight, at every token. oneDNN can do that
once.
"""

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 16


class _PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.data.contiguous(), _TYPICAL_ROWS)
        self.bias = linear.bias

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(hidden.float(), self.weight, self.bias, "none", [], "")


def for_few_rows(linear: nn.Linear) -> nn.Module:
    """For inference only."""
    suits = linear.weight.is_cpu and linear.weight.dtype == torch.float32 and not linear._forward_hooks
    return _PackedLinear(linear) if suits and torch.backends.mkldnn.is_available() else linear
