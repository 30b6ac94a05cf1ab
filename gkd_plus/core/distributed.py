"""Collectives. Each is a no-op on one process, and otherwise must be called by every rank."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import TypeVar, cast
from uuid import uuid4

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather_object, recursively_apply, reduce
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from .terminal import printable

T = TypeVar("T")
E = TypeVar("E", bound=Exception)
logger = logging.getLogger("gkd_plus")


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def local_rank() -> int:
    """This rank's number on its own machine."""
    return int(os.environ.get("LOCAL_RANK", rank())) if dist.is_initialized() else 0


def neighbours(size: int) -> dist.ProcessGroup:
    """This rank's group of `size` ranks that follow each other, and so lie on one machine if they can."""
    return _groups(dist.group.WORLD, size)


@cache
def _groups(world: dist.ProcessGroup, size: int) -> dist.ProcessGroup:
    return dist.new_subgroups(size, world)[0]


def leave_the_other_ranks() -> None:
    """torch asks for this before a rank exits. Its threads may otherwise abort a process that has finished."""
    if dist.is_initialized():
        dist.destroy_process_group()


def note(message: str) -> None:
    """Tell the user something, once for all ranks."""
    if rank() == 0:
        logger.warning("gkd_plus: %s", printable(message))


def summed(values: Sequence[int]) -> list[int]:
    """Each value summed over the ranks."""
    if world_size() == 1:
        return list(values)
    return reduce(torch.tensor(values, device=PartialState().device), "sum").tolist()


def any_rank(flag: bool) -> bool:
    return summed([int(flag)])[0] > 0


def gathered(items: list[T]) -> list[T]:
    """The ranks' lists, joined in rank order."""
    return gather_object(items) if world_size() > 1 else items


def gather_rows(data: T, count: int) -> T:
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
    takes_a_message = failure and type(failure).__module__.partition(".")[0] in ("builtins", "gkd_plus")
    kind = type(failure) if failure and takes_a_message else RuntimeError
    reports = gathered([(kind, f"{failure} (on rank {rank()})")] if failure else [])
    if failure:
        raise on_all_ranks(failure)
    kind, message = reports[0]
    raise on_all_ranks((RuntimeError if issubclass(kind, UnicodeError) else kind)(message))


def on_all_ranks(error: E) -> E:
    """Marks an error that every rank raises at the same place, so that they can still act together after it."""
    vars(error)["on_all_ranks"] = True
    return error


def is_on_all_ranks(error: BaseException) -> bool:
    return world_size() == 1 or "on_all_ranks" in vars(error)


@contextmanager
def on_first_rank(context: AbstractContextManager[None]) -> Iterator[None]:
    """Rank 0 alone enters the `context`. If it cannot, all ranks raise."""
    with ExitStack() as stack:
        with together():
            stack.enter_context(context if rank() == 0 else nullcontext())
        yield


def main_first(work: Callable[[], T]) -> T:
    """Run `work` on rank 0, on each other machine's first rank, then on the rest, which find a cache of it.

    An error ends every rank.
    """
    own_turn = 0 if rank() == 0 else 1 if local_rank() == 0 else 2
    for turn in range(3):
        with together():
            if turn == own_turn:
                result = work()
    return result


def machines_share(folder: str | Path) -> bool:
    """Whether all machines see the same `folder`, which rank 0 must be able to write to if there are several."""
    if not any_rank(rank() > 0 and local_rank() == 0):
        return True
    probe = Path(folder, gathered([f".probe-{uuid4()}"])[0])
    with together():
        if rank() == 0:
            probe.parent.mkdir(parents=True, exist_ok=True)
            probe.touch()
    unseen = any_rank(not probe.exists())
    if rank() == 0:
        probe.unlink()
    return not unseen


def is_sharded(model: nn.Module) -> bool:
    """Whether calling `model` involves the other ranks."""
    return any(isinstance(module, FSDPModule) for module in model.modules()) or has_zero3_weights(model)


def has_zero3_weights(model: nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())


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
