"""Collectives. Each is a no-op on one process, and otherwise must be called by every rank."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

T = TypeVar("T")
logger = logging.getLogger("gkd_plus")


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def note(message: str) -> None:
    """Tell the user something, once for all ranks."""
    if rank() == 0:
        logger.warning("gkd_plus: %s", message)


def _collective_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator()
    return torch.device("cpu") if accelerator is None or dist.get_backend() == "gloo" else accelerator


def summed(values: list[float]) -> list[float]:
    """Each value summed over the ranks."""
    if world_size() == 1:
        return values
    total = torch.tensor(values, dtype=torch.float64, device=_collective_device())
    dist.all_reduce(total)
    return total.tolist()


def any_rank(flag: bool) -> bool:
    return summed([float(flag)])[0] > 0


def gathered(items: list[T]) -> list[T]:
    """The ranks' lists, joined in rank order."""
    return gather_object(items) if world_size() > 1 else items


def gather_rows(data: Any, count: int) -> Any:
    """Join the first `count` rows of each rank's tensors, in rank order. `count` may differ between ranks."""
    counts = gathered([count])

    def gather(tensor: Tensor) -> Tensor:
        if len(counts) == 1:
            return tensor[:count]
        padded = tensor.new_zeros(max(counts), *tensor.shape[1:])
        padded[:count] = tensor[:count]
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded)
        return torch.cat([part[:size] for part, size in zip(parts, counts, strict=True)])

    return recursively_apply(gather, data)


@contextmanager
def together() -> Iterator[None]:
    """Raise on every rank if the block raises on any. The block itself must hold no collective."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    if not any_rank(failure is not None):
        return
    kind: Any = type(failure) if type(failure).__module__ == "builtins" else RuntimeError
    reports = gathered([(kind, f"{failure} (on rank {rank()})")] if failure else [])
    if failure:
        raise failure
    kind, message = reports[0]
    raise (RuntimeError if issubclass(kind, UnicodeError) else kind)(message)


def main_first(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 and then on the others, which find its cache. An error ends every rank."""
    results = []
    for first in (True, False):
        with together():
            if first == (rank() == 0):
                results.append(work())
    return results[0]


def is_sharded(model: nn.Module) -> bool:
    """Whether calling `model` involves the other ranks."""
    return any(isinstance(module, FSDPModule) for module in model.modules()) or any(
        hasattr(parameter, "ds_id") for parameter in model.parameters()
    )


def full_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def full_tensor(parameter: Tensor) -> Tensor:
    """The whole of a parameter that ZeRO-3 or FSDP2 may have sharded."""
    if isinstance(parameter, DTensor):
        return cast(DTensor, parameter.detach().to(parameter.device_mesh.device_type)).full_tensor()
    if hasattr(parameter, "ds_id"):
        with sys.modules["deepspeed"].zero.GatheredParameters([parameter]):
            return parameter.data  # DeepSpeed lets go of this memory afterwards, but does not free it.
    return parameter.data


def reshard(model: nn.Module) -> None:
    """Release what FSDP2 keeps gathered after a forward pass that no backward pass follows."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
