"""What a step changes before its update, so that a step that failed can be taken back."""

import random
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class StepStart:
    step: int
    device: torch.device
    of_python: tuple[Any, ...]
    of_numpy: Any
    of_cpu: Tensor
    of_device: Tensor | None
    statistics: list[tuple[Tensor, Tensor]]  # Batch norm's, each beside its copy.

    @classmethod
    def now(cls, step: int, device: torch.device, statistics: list[Tensor]) -> Self:
        own = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        generators = random.getstate(), np.random.get_state(), torch.get_rng_state(), own
        return cls(step, device, *generators, [(each, each.clone()) for each in statistics])

    def restore(self) -> None:
        random.setstate(self.of_python)
        np.random.set_state(self.of_numpy)
        torch.set_rng_state(self.of_cpu)
        if self.of_device is not None:
            torch.get_device_module(self.device).set_rng_state(self.of_device, self.device)
        for buffer, before in self.statistics:
            buffer.copy_(before)
