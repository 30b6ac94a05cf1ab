"""Means over ranks and steps, for the logs."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .distributed import gathered


class Tally:
    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, name: str, total: float, count: float = 1) -> None:
        self.sums[name][0] += total
        self.sums[name][1] += count

    @contextmanager
    def timing(self, name: str, device: torch.device) -> Iterator[None]:
        """Add the block's seconds to `name`, whose count is kept elsewhere."""
        start = time.perf_counter()
        yield
        if device.type != "cpu":
            torch.accelerator.synchronize()
        self.add(name, time.perf_counter() - start, 0)

    def flush(self) -> dict[str, float]:
        """The means since the last flush. All ranks must call this."""
        everyone = Tally()
        for name, (total, count) in gathered(list(self.sums.items())):
            everyone.add(name, total, count)
        self.sums.clear()
        return {name: total / count for name, (total, count) in everyone.sums.items() if count}
