"""Inference with a model in training: in place, or on a throwaway whole copy.

Generating from a copy leaves nothing to restore: the model keeps its hooks, its checkpointing, its train mode and,
since LoRA is folded into new tensors, its exact base weights. Unsharded weights are shared, not copied.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from peft.tuners import lora
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .._compat import empty_copy, submodules
from ..distributed import full_tensor, is_sharded, reshard
from .lora import is_plain_lora
from .onednn import for_few_rows


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Eval mode, which also bypasses activation checkpointing, with each module's own mode put back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        # Compiled layers would be compiled again for every layer's cache, and for each probe.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            model.eval()
            yield
    finally:
        for module, training in modes:
            module.training = training
        reshard(model)


@torch.no_grad()
def replica(model: nn.Module, writable: bool = False, linear_dtype: torch.dtype | None = None) -> PreTrainedModel:
    """All ranks must call this if the model is sharded.

    A `writable` copy owns its weights and keeps its LoRA layers. `linear_dtype` saves autocast a cast for every token.
    """
    reshard(model)
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return _Copier(is_sharded(model), writable, linear_dtype, head).module(model)


@torch.no_grad()
def frozen_copy(model: nn.Module) -> PreTrainedModel:
    """A whole copy that owns the weights that are being trained, and shares the others where they are not sharded."""
    reshard(model)
    return _Copier(is_sharded(model), True, None, None, shares_frozen=True).module(model)


@dataclass
class _Copier:
    """A class, since a recursive closure is a reference cycle, which would keep the gathered weights alive."""

    sharded: bool
    writable: bool
    linear_dtype: torch.dtype | None
    head: nn.Module | None
    shares_frozen: bool = False
    copies: dict[tuple[int, torch.dtype | None], nn.Parameter] = field(default_factory=dict)  # Keeps weights tied.

    def module(self, module: nn.Module) -> nn.Module:
        if not self.writable and _foldable(module):
            return for_few_rows(_folded(module, self.linear_dtype))
        copy = empty_copy(module, keep_hooks=not self.sharded)
        dtype = self.linear_dtype if type(copy) is nn.Linear else None
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            setattr(copy, name, self.parameter(parameter, dtype))
        for name, child in submodules(module).items():
            copy.add_module(name, self.module(child))
        return for_few_rows(copy) if module is self.head and type(copy) is nn.Linear and not self.writable else copy

    def parameter(self, parameter: nn.Parameter, dtype: torch.dtype | None) -> nn.Parameter:
        key = id(parameter), dtype
        if key not in self.copies:
            # A quantized parameter carries its scales as attributes, so it is kept as it is.
            quantized = type(parameter) is not nn.Parameter and not self.sharded and dtype is None
            whole = parameter if quantized else nn.Parameter(full_tensor(parameter).to(dtype=dtype), False)
            shared = not self.writable or (self.shares_frozen and not parameter.requires_grad)
            self.copies[key] = whole if shared else deepcopy(whole)
        return self.copies[key]


def _foldable(module: Any) -> bool:
    return is_plain_lora(module) and type(module.base_layer).forward in (nn.Linear.forward, Conv1D.forward)


def _folded(layer: lora.Linear, dtype: torch.dtype | None) -> nn.Linear:
    base = layer.base_layer
    weight = full_tensor(base.weight)
    weight = weight.T if isinstance(base, Conv1D) else weight
    folded = weight.float()
    for name in layer.active_adapters:
        if name in layer.lora_A:
            down, up = (full_tensor(part[name].weight).float() for part in (layer.lora_A, layer.lora_B))
            folded = torch.addmm(folded, up, down, alpha=layer.scaling[name])
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(folded.to(dtype or weight.dtype), False)
    if base.bias is not None:
        linear.bias = nn.Parameter(full_tensor(base.bias), False)
    return linear
