"""What a model's own processor makes of images: their tokens, and the model's further inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, ProcessorMixin

from ..losses.functional import IGNORE
from ..types import Row, to_device
from .pictures import Picture

Images = Sequence[Picture]
_BLANK_SIZE = 56, 56


@dataclass
class ImageInputs:
    processor: ProcessorMixin
    config: PreTrainedConfig
    # By the sizes of a row's images, which decide them.
    _texts: dict[tuple[tuple[int, int], ...], tuple[str, ...]] = field(default_factory=dict)

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""
        return self.processor.image_token

    @property
    def image_id(self) -> int:
        """Of the tokens whose embeddings the image replaces."""
        return self.config.image_token_id

    @property
    def unwritable(self) -> set[int]:
        """In a sample, these would stand for an image or a video that is not there."""
        return {self.image_id, getattr(self.config, "video_token_id", None) or self.image_id}

    def texts_of(self, pictures: Images) -> tuple[str, ...]:
        """What the processor puts in place of each placeholder. Some spend fewer tokens on one of several images."""
        images, tokenizer = [picture.open() for picture in pictures], self.processor.tokenizer
        sizes = tuple(image.size for image in images)
        if sizes not in self._texts:
            text = tokenizer.eos_token.join([self.placeholder] * len(images))
            (ids,) = self.processor(text=[text], images=[images], add_special_tokens=False)["input_ids"]
            written = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            self._texts[sizes] = tuple(written.split(tokenizer.eos_token))
        return self._texts[sizes]

    def blank_row(self) -> Row:
        """With an image and no targets, for a rank that must run the vision tower only because the others do."""
        from PIL import Image

        picture = Picture(Image.new("RGB", _BLANK_SIZE, "white"))
        ids = [*self.processor.tokenizer.encode(self.texts_of([picture])[0], add_special_tokens=False), 0]
        return Row(ids, [IGNORE] * len(ids), ids, "filler", images=(picture,))

    def inputs(self, images: Sequence[Images], ids: Tensor, dtype: torch.dtype) -> dict[str, Any]:
        """For the padded batch `ids`, whose rows have these `images`. They go to its device."""
        if not (opened := [[picture.open() for picture in own] for own in images if own]):
            return {}
        texts = [self.placeholder * len(own) for own in opened]
        inputs: dict[str, Any] = {}
        for name, value in self.processor(text=texts, images=opened, padding=True, return_tensors="pt").items():
            if name.endswith("token_type_ids"):
                inputs[name] = (ids == self.image_id).long()
            elif name not in ("input_ids", "attention_mask"):
                inputs[name] = to_device(value, ids.device, dtype if value.is_floating_point() else None)
        return inputs
