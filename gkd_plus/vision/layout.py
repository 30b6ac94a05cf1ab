"""Rows with images, for a vision-language model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from transformers import PreTrainedModel

from ..core.distributed import is_sharded, world_size
from ..layouts.padded import PaddedLayout
from ..types import Packed, Row
from .image_inputs import ImageInputs
from .tower import tower_names


@dataclass(frozen=True)
class VisionLayout:
    """Padded rows, and whatever the model's own processor makes of their images."""

    padded: PaddedLayout
    image_inputs: ImageInputs
    model: PreTrainedModel  # Without any PEFT wrapper.

    def pack(self, rows: Sequence[Row]) -> Packed:
        shown = list(rows)
        if self._tower_always_runs and not any(row.images for row in rows):
            shown.append(self.image_inputs.blank_row())
        packed = self.padded.pack(shown)
        images = self.image_inputs.inputs([row.images for row in shown], packed.inputs["input_ids"], self.model.dtype)
        return replace(packed, rows=rows, inputs={**packed.inputs, **images})

    @cached_property
    def _tower_always_runs(self) -> bool:
        """Whether other ranks would wait for its weights or its gradients. Known once the model has been wrapped."""
        tower = (p for name in tower_names(self.model) for p in self.model.get_submodule(name).parameters())
        return world_size() > 1 and (is_sharded(self.model) or any(p.requires_grad for p in tower))
