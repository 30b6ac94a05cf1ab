"""Inference with a model in training: in place, or on a throwaway whole copy.

Generating from a copy leaves nothing to restore: the model keeps its hooks, its checkpointing, its train mode and,
since LoRA is folded into new tensors, its exact base weights. Unsharded weights are shared, not copied.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.pytorch_utils import Conv1D

from ..distributed import full_tensor, is_sharded, reshard
from .packed import for_few_rows


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Eval mode, which also bypasses activation checkpointing, with each module's own mode put back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes:
            module.training = training
        reshard(model)


@torch.no_grad()
def replica(model: nn.Module, writable: bool = False, linear_dtype: torch.dtype | None = None) -> Any:
    """All ranks must call this if the model is sharded.

    A `writable` copy owns its weights and keeps its LoRA layers. `linear_dtype` saves autocast a cast for every token.
    """
    reshard(model)
    sharded = is_sharded(model)
    parameters: dict[int, Tensor] = {}

    def whole(parameter: Tensor) -> Tensor:
        if id(parameter) not in parameters:
            # Quantized parameters carry their scales as attributes, so they are kept as they are where possible.
            keep = type(parameter) is not nn.Parameter and not sharded
            own = parameter if keep else nn.Parameter(full_tensor(parameter), False)
            parameters[id(parameter)] = deepcopy(own) if writable else own
        return parameters[id(parameter)]

    head = getattr(model, "get_output_embeddings", lambda: None)()

    def clone(module: Any) -> nn.Module:
        if not writable and _foldable(module):
            return for_few_rows(_folded(module, linear_dtype))
        kind = next(c for c in type(module).__mro__ if not issubclass(c, FSDPModule))
        copy: Any = object.__new__(kind)
        state = vars(copy)
        state |= {name: x.copy() if type(x) in (list, dict, set) else x for name, x in vars(module).items()}
        state["training"] = False
        for name in ("forward", "generate", "_compiled_call_impl", "_is_fsdp_managed_module"):  # Bound to the original.
            state.pop(name, None)
        if sharded:
            state |= {
                name: OrderedDict()
                for name in state
                if name.startswith("_") and "_hooks" in name and isinstance(state[name], dict)
            }
        state["_parameters"] = {name: None if p is None else whole(p) for name, p in module._parameters.items()}
        state["_modules"] = {name: None if m is None else clone(m) for name, m in module._modules.items()}
        if kind is nn.Linear and linear_dtype is not None:
            copy.weight = nn.Parameter(copy.weight.to(linear_dtype), False)
        return for_few_rows(copy) if module is head and kind is nn.Linear and not writable else copy

    return clone(model)


def _foldable(module: nn.Module) -> bool:
    return (
        isinstance(module, lora.Linear)
        and type(module.base_layer).forward in (nn.Linear.forward, Conv1D.forward)
        and not (module.lora_variant or module.merged or module.disable_adapters or any(module.lora_bias.values()))
    )


def _folded(layer: Any, dtype: torch.dtype | None) -> nn.Linear:
    base = layer.base_layer
    weight = full_tensor(base.weight)
    weight = weight.T if isinstance(base, Conv1D) else weight
    folded = weight.float()
    for name in layer.active_adapters:
        if name in layer.lora_A:
            down, up = (full_tensor(part[name].weight).float() for part in (layer.lora_A, layer.lora_B))
            folded = torch.addmm(folded, up, down, alpha=layer.scaling[name])
    linear: Any = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(folded.to(dtype or weight.dtype), False)
    linear.bias = None if base.bias is None else nn.Parameter(full_tensor(base.bias), False)
    return linear
