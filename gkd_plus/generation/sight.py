"""The images of the prompts that a model samples from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ..data.eyes import Eyes, Images
from ..models.tying import without_peft


@dataclass(frozen=True)
class Sight:
    """`images` has those of each prompt."""

    eyes: Eyes | None = None
    images: Sequence[Images] = ()

    def __bool__(self) -> bool:
        return any(self.images)

    def of(self, prompts: Sequence[int]) -> "Sight":
        return replace(self, images=[self.images[i] if self else () for i in prompts])

    def keys(self, count: int) -> list[tuple[bytes, ...]]:
        return [tuple(image.digest for image in own) for own in self.images] if self else [()] * count

    def inputs(self, model: PreTrainedModel, ids: Tensor) -> dict[str, Any]:
        return self.eyes.inputs(self.images, ids, without_peft(model).dtype) if self.eyes is not None else {}


NO_SIGHT = Sight()
