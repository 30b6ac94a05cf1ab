"""Sampling from a student that is being trained."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from ..distributed import is_sharded
from ..models.replica import replica
from ..types import Row
from .sampling import Ids, Sampling, sample


@dataclass
class StudentWriter:
    """All ranks must make the same calls."""

    model: PreTrainedModel
    accelerator: Accelerator
    gathers: bool = True  # Whether a sharded student is gathered to sample.

    def snapshot(self) -> PreTrainedModel:
        """What samples for the student as it is now: a throwaway copy, unless there is no room for one."""
        spread = len(set(getattr(self.model, "hf_device_map", {}).values())) > 1
        if spread or (is_sharded(self.model) and not self.gathers):
            return self.model
        with self.accelerator.autocast():
            device = self.accelerator.device.type
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            return replica(self.model, linear_dtype=dtype)

    def completions(
        self, rows: Sequence[Row], sampling: Sampling, seed: int, snapshot: PreTrainedModel | None = None
    ) -> Ids:
        model = self.snapshot() if snapshot is None else snapshot
        with self.accelerator.autocast():
            return sample(model, [row.prompt for row in rows], sampling, seed)
