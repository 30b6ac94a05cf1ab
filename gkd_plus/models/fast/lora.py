"""LoRA with fewer passes over memory.

PEFT writes the adapter's output, scales it and adds it, which is six passes over a tensor of the layer's full width,
and two more in the backward pass. Under autocast it also copies each input to fp32 and back, and keeps that copy.
"""

from functools import partial
from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

from ...core._compat import has_hooks, has_own_forward
from ...losses.targets import autocasts


def is_plain_lora(layer: nn.Module) -> bool:
    """Whether it computes `base(x) + B(A(x)) * scaling` as it stands, with no variant such as DoRA."""
    return isinstance(layer, lora.Linear) and not (
        layer.lora_variant or layer.merged or layer.disable_adapters or any(layer.lora_bias.values())
    )


def use_lean_lora(model: nn.Module, sharded: bool) -> None:
    """For good, since activation checkpointing runs the layers again later. Any other case still gets PEFT's code."""
    for layer in model.modules():
        if type(layer) is lora.Linear and not has_own_forward(layer):
            layer.forward = partial(_forward, layer, sharded)


def _forward(layer: lora.Linear, sharded: bool, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if args or kwargs or len(names) != 1 or not is_plain_lora(layer):
        return lora.Linear.forward(layer, x, *args, **kwargs)
    (name,) = names
    first, second, base = layer.lora_A[name], layer.lora_B[name], layer.base_layer
    if not autocasts(x.device) and x.dtype != first.weight.dtype:  # The adapter then computes in its own precision.
        return lora.Linear.forward(layer, x)
    narrow = first(layer.lora_dropout[name](x)) * layer.scaling[name]
    # A sharded weight is whole only during its own module's call, and a hook must see what its layer really returns.
    if sharded or has_hooks(base) or has_hooks(second) or has_own_forward(second):
        result = base(x)
        return result + second(narrow).to(result.dtype)
    result = base(x.reshape(-1, x.shape[-1]))  # In two dimensions it is no view, so autograd lets it change for free.
    result.addmm_(narrow.reshape(len(result), narrow.shape[-1]).to(result.dtype), second.weight.T.to(result.dtype))
    return result.view(*x.shape[:-1], result.shape[-1])
