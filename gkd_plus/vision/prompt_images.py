"""The images of the prompts that a model samples from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ..models.tying import without_peft
from .image_inputs import ImageInputs, Images


@dataclass(frozen=True)
class PromptImages:
    """`images` has those of each prompt."""

    image_inputs: ImageInputs | None = None
    images: Sequence[Images] = ()

    def __bool__(self) -> bool:
        return any(self.images)

    def of(self, prompts: Sequence[int]) -> "PromptImages":
        return replace(self, images=[self.images[i] if self else () for i in prompts])

    def keys(self, count: int) -> list[tuple[bytes, ...]]:
        return [tuple(image.digest for image in own) for own in self.images] if self else [()] * count

    def inputs(self, model: PreTrainedModel, ids: Tensor) -> dict[str, Any]:
        return (
            self.image_inputs.inputs(self.images, ids, without_peft(model).dtype)
            if self.image_inputs is not None
            else {}
        )


NO_IMAGES = PromptImages()
