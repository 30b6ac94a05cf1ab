"""How much memory a device has, and how much of it sampling may keep while the student trains."""

import os
from collections.abc import Sequence

import psutil
import torch
from torch import Tensor


def free_and_total(device: torch.device) -> tuple[int, int]:
    """In bytes. What torch's allocator holds but does not use is free. A machine's ranks share the host's memory."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total
    host, ranks = psutil.virtual_memory(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return host.available // ranks, host.total // ranks


def most_kept(free: float, total: float) -> float:
    """The bytes that the copy which samples may keep from step to step. Its KV cache may keep as many."""
    return min(total / 16, free / 4)


def fits_between_steps(tensors: Sequence[Tensor], device: torch.device) -> bool:
    size = sum(tensor.nbytes for tensor in tensors)
    free, total = free_and_total(device)
    return size <= most_kept(free + size, total)
