"""Sampling from a student that is being trained."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from ..core.distributed import is_sharded
from ..models.replica import OwnWeights, replica
from ..types import Row
from ..vision.image_inputs import ImageInputs
from .fixed_decoder import FixedShapeDecoder
from .sampling import Writer, sample_rows
from .settings import Ids, Sampling


@dataclass
class StudentWriter:
    """All ranks must make the same calls."""

    model: PreTrainedModel
    accelerator: Accelerator
    gathers: bool = True  # Whether a sharded student is gathered to sample.
    image_inputs: ImageInputs | None = None
    decoder: FixedShapeDecoder | None = None
    _kept: OwnWeights = field(default_factory=dict)  # The last copy's, where the decoder's graphs read them.

    def snapshot(self) -> PreTrainedModel:
        """What samples for the student as it is now: a copy, unless there is no room for one."""
        spread = len(set(getattr(self.model, "hf_device_map", {}).values())) > 1
        if spread or (is_sharded(self.model) and not self.gathers):
            return self.model
        own, self._kept = self._kept, {}
        with self.accelerator.autocast():
            device = self.accelerator.device.type
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            copy = replica(self.model, linear_dtype=dtype, own=own)
        if self.decoder is not None and self.decoder.keeps_weights(copy, list(own.values())):
            self._kept = own
        return copy

    def frozen(self) -> "Snapshot":
        """For several calls between two updates."""
        return Snapshot(self.snapshot(), self.accelerator, self.image_inputs, self.decoder)

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        return self.frozen().completions(rows, sampling, seed)


@dataclass
class Snapshot:
    model: PreTrainedModel
    accelerator: Accelerator
    image_inputs: ImageInputs | None
    decoder: FixedShapeDecoder | None

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        with self.accelerator.autocast():
            return sample_rows(self.model, rows, sampling, seed, self.image_inputs, self.decoder)


class ChangingWriter(Writer, Protocol):
    def frozen(self) -> Writer:
        """It writes as the model does now. All ranks must call this."""
