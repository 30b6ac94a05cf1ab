"""Inference with a model in training: in place, or on a whole copy.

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
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..core._compat import empty_copy, keep_fused_forward, submodules
from ..core.distributed import full_tensor, is_sharded, reshard
from ..quantization.training import rounding_of
from .fast.lora import is_plain_lora
from .fast.onednn import for_few_rows

_Key = tuple[int, torch.dtype | None]  # The id of what was copied, and the dtype that it was cast to.
OwnWeights = dict[_Key, Tensor]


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
def replica(
    model: nn.Module, writable: bool = False, linear_dtype: torch.dtype | None = None, own: OwnWeights | None = None
) -> PreTrainedModel:
    """All ranks must call this if the model is sharded.

    A `writable` copy owns its weights and keeps its LoRA layers. `linear_dtype` saves autocast a cast for every token.
    `own` is filled with the weights that the copy does not share. If it has an earlier copy's, those are overwritten.
    """
    reshard(model)
    head = getattr(model, "get_output_embeddings", lambda: None)()
    own = {} if own is None else own
    copier = _Copier(is_sharded(model), writable, linear_dtype, head, earlier=dict(own), own=own)
    own.clear()
    return copier.module(model)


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
    earlier: OwnWeights = field(default_factory=dict)
    own: OwnWeights = field(default_factory=dict)
    copies: dict[_Key, nn.Parameter] = field(default_factory=dict)  # Keeps weights tied.

    def module(self, module: nn.Module) -> nn.Module:
        if not self.writable and (_foldable(module) or (type(module) is nn.Linear and rounding_of(module))):
            return for_few_rows(self.folded(module))
        copy = empty_copy(module, keep_hooks=not self.sharded)
        if not self.writable:
            keep_fused_forward(module, copy)
        dtype = self.linear_dtype if type(copy) is nn.Linear else None
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            setattr(copy, name, self.parameter(parameter, dtype))
        for name, child in submodules(module).items():
            copy.add_module(name, self.module(child))
        return for_few_rows(copy) if module is self.head and type(copy) is nn.Linear and not self.writable else copy

    def parameter(self, parameter: nn.Parameter, dtype: torch.dtype | None) -> nn.Parameter:
        key = id(parameter), dtype
        if key not in self.copies:
            if self.sharded or dtype not in (None, parameter.dtype):
                whole = self.owned(key, full_tensor(parameter), dtype)
            else:  # A quantized parameter carries its scales as attributes, so it is kept as it is.
                whole = nn.Parameter(parameter.data, False) if type(parameter) is nn.Parameter else parameter
            shared = not self.writable or (self.shares_frozen and not parameter.requires_grad)
            self.copies[key] = whole if shared else deepcopy(whole)
        return self.copies[key]

    def owned(self, key: _Key, values: Tensor, dtype: torch.dtype | None) -> nn.Parameter:
        """In the earlier copy's memory if there is any, since a CUDA graph reads from fixed addresses."""
        old, dtype = self.earlier.pop(key, None), dtype or values.dtype
        if old is not None and (old.shape, old.dtype, old.device) == (values.shape, dtype, values.device):
            self.own[key] = old.copy_(values)
        else:
            self.own[key] = values.to(dtype)
        return nn.Parameter(self.own[key], False)

    def folded(self, layer: lora.Linear) -> nn.Linear:
        """With its adapter merged, and with any rounding of `quantization_aware`, for which a plain layer comes too."""
        base = getattr(layer, "base_layer", layer)
        weight = full_tensor(base.weight)
        weight = weight.T if isinstance(base, Conv1D) else weight
        folded = weight.to(torch.float32, copy=True)  # It is never the base weight, which a refresh would overwrite.
        for name in getattr(layer, "active_adapters", ()):
            if name in layer.lora_A:
                down, up = (full_tensor(part[name].weight).float() for part in (layer.lora_A, layer.lora_B))
                folded.addmm_(up, down, alpha=layer.scaling[name])
        if rounding := rounding_of(layer):
            folded = rounding.grid(folded.to(weight.dtype))
        linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        linear.weight = self.owned((id(layer), None), folded, self.linear_dtype or weight.dtype)
        if base.bias is not None:
            linear.bias = self.parameter(base.bias, self.linear_dtype)
        return linear


def _foldable(module: Any) -> bool:
    return is_plain_lora(module) and type(module.base_layer).forward in (nn.Linear.forward, Conv1D.forward)
