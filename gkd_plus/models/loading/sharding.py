"""Shards a teacher over the ranks. It always uses FSDP2 on its own, whatever the student uses."""

from collections.abc import Callable
from typing import Any, cast

import torch
from accelerate.utils import find_tied_parameters
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from ...core._compat import weights_taken_as_they_load
from ...core.distributed import note, rank, together, world_size
from ..layers import repeated_layers

# transformers would place the model, and choose its kernels, for the host that it passes through.
_ON_THE_HOST = {"device_map": None, "use_kernels": False, "kernel_config": None}


def load_sharded(
    load: Callable[..., PreTrainedModel], kwargs: dict[str, Any], vocab: int, offload: bool, device: torch.device
) -> nn.Module:
    """`load` is a `from_pretrained`, which runs as it would for a whole model. A rank keeps its slice of each weight.

    transformers can also slice a weight as it reads it. But it converts the weight afterwards, and a conversion that
    joins, splits or transposes weights is wrong for a slice.
    """
    slices: dict[nn.Parameter, Tensor] = {}

    def keep_own_slice(weight: nn.Parameter) -> nn.Parameter:
        if weight.dim() == 0 or len(weight) == vocab:  # transformers may yet compare the embeddings with the head.
            return weight
        outline = nn.Parameter(weight.data.to("meta"), requires_grad=False)
        slices[outline] = _own_slice(weight.data).to("cpu" if offload else device, copy=True)
        return outline

    if unused := [name for name in _ON_THE_HOST if kwargs.get(name)]:
        note(f"A sharded teacher is loaded without {unused}.")
    with together(), weights_taken_as_they_load(keep_own_slice):
        model = load(**kwargs | _ON_THE_HOST)
    by_name = {name: slices.pop(weight) for name, weight in model.named_parameters() if weight.is_meta}
    shard_model(model, offload, device)
    while by_name:  # One at a time, so that no more than one slice exists twice.
        name, values = by_name.popitem()
        _fill(model.get_parameter(name), values)
    return model


def _own_slice(weight: Tensor) -> Tensor:
    """FSDP cuts the first dimension as `chunk` does, so the last ranks may get nothing."""
    chunks = weight.chunk(world_size())
    return chunks[rank()] if rank() < len(chunks) else weight[:0]


def _fill(shard: nn.Parameter, values: Tensor) -> None:
    """`DTensor.from_local` would move `values` to the GPU, which defeats offloading."""
    filled = cast(DTensor, torch.empty_like(shard, device=values.device))
    filled.to_local().copy_(values)
    torch.utils.swap_tensors(shard, nn.Parameter(filled, requires_grad=False))


def shard_model(model: PreTrainedModel, offload: bool, device: torch.device) -> nn.Module:
    """Each layer is gathered for its forward pass alone. The rest, with the head, stays until `reshard`."""
    model.requires_grad_(False)
    scalars = {weight for weight in model.parameters() if weight.dim() == 0}  # FSDP cannot cut them.
    for scalar in scalars:
        scalar.data = scalar.data.to(device)
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (world_size(),)),
        "offload_policy": CPUOffloadPolicy(pin_memory=device.type != "cpu") if offload else OffloadPolicy(),
        "ignored_params": scalars,
    }
    tied = {model.get_parameter(names[0]) for names in find_tied_parameters(model)}
    for unit in [*repeated_layers(model), model.get_input_embeddings()]:
        if tied.isdisjoint(unit.parameters()):
            fully_shard(unit, reshard_after_forward=True, **options)
    fully_shard(model, reshard_after_forward=False, **options)
    return model
