"""torch's private oneDNN operators. They are not in `_compat.py`, since the losses import only torch."""

import torch
from torch import Tensor, nn

_OPERATORS = ("_reorder_linear_weight", "_linear_pointwise")
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in _OPERATORS)


def suits_onednn(factor: Tensor) -> bool:
    """Subclasses, such as quantized or sharded weights, have products of their own."""
    plain = type(factor) in (Tensor, nn.Parameter) and factor.is_cpu and factor.dtype == torch.float32
    return plain and _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled) and factor.numel() > 0


def onednn_weight(weight: Tensor, rows: int) -> Tensor:
    """`weight` in the arrangement that suits inputs of about so many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def onednn_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")
