"""Sampling from a student that is being trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from ..data.eyes import Eyes
from ..distributed import is_sharded
from ..models.replica import replica
from ..types import Row
from .sampling import Ids, Sampling, Writer, sample_rows


@dataclass
class StudentWriter:
    """All ranks must make the same calls."""

    model: PreTrainedModel
    accelerator: Accelerator
    gathers: bool = True  # Whether a sharded student is gathered to sample.
    eyes: Eyes | None = None

    def snapshot(self) -> PreTrainedModel:
        """What samples for the student as it is now: a throwaway copy, unless there is no room for one."""
        spread = len(set(getattr(self.model, "hf_device_map", {}).values())) > 1
        if spread or (is_sharded(self.model) and not self.gathers):
            return self.model
        with self.accelerator.autocast():
            device = self.accelerator.device.type
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            return replica(self.model, linear_dtype=dtype)

    def frozen(self) -> "Snapshot":
        """For several calls between two updates."""
        return Snapshot(self.snapshot(), self.accelerator, self.eyes)

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        return self.frozen().completions(rows, sampling, seed)


@dataclass
class Snapshot:
    model: PreTrainedModel
    accelerator: Accelerator
    eyes: Eyes | None

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        with self.accelerator.autocast():
            return sample_rows(self.model, rows, sampling, seed, self.eyes)


class ChangingWriter(Writer, Protocol):
    def frozen(self) -> Writer:
        """It writes as the model does now. All ranks must call this."""
