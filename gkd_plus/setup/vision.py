"""Plans a run whose rows have images."""

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from peft import PeftConfig
from transformers import PreTrainedModel, ProcessorMixin

from .._compat import attention_name
from ..data.eyes import Eyes
from ..data.images import ImageReader, has_images
from ..data.prepare import Rows, named_splits, undecoded
from ..data.summary import STREAM_ROWS
from ..distributed import note
from ..models.tower import tower_names
from ..teachers.compatibility import ModelInfo, find_processor
from .option_checks import check_range, option


@dataclass(kw_only=True)
class VisionOptions:
    processor_kwargs: dict[str, Any] | str | None = option(
        None, "Settings of the student's image processor, such as how large it makes an image."
    )
    teacher_processor_kwargs: dict[str, Any] | str | None = option(None, "The same for a teacher's.")
    max_image_pixels: int = option(50_000_000, "A larger image is refused before it is decoded.")
    fetch_image_urls: bool = option(False, "Download the images that rows give as URLs.")
    lora_vision_tower: bool = option(False, "In a run with images, let the adapter reach the vision tower too.")

    def _check_vision(self) -> None:
        check_range(self, "max_image_pixels", 1)
        for name in ("processor_kwargs", "teacher_processor_kwargs"):
            if isinstance(getattr(self, name), str):
                raise ValueError(f'`{name}` must be a mapping, such as {{"do_image_splitting": false}}.')

    def image_reader(self) -> ImageReader:
        return ImageReader(self.max_image_pixels, self.fetch_image_urls)


def any_images(data: Sequence[Rows], columns: Any) -> bool:
    """`data` are the training and evaluation sets. Of a stream, only the opening is looked at."""
    for _, dataset in named_splits(*data) if data else ():
        for row in islice(undecoded(dataset), None if hasattr(dataset, "__len__") else STREAM_ROWS):
            with suppress(ValueError):  # The encoder names a bad row.
                if has_images(row, columns):
                    return True
    return False


def give_eyes(model: ModelInfo, given: object, settings: Any, loading: dict[str, Any]) -> None:
    """The model then uses its processor's tokenizer and chat template. `given` may be that processor."""
    if isinstance(given, ProcessorMixin) and settings:
        raise ValueError(
            "`processor_kwargs` cannot apply to a processor that is already loaded. Leave one of them out."
        )
    processor = given if isinstance(given, ProcessorMixin) else find_processor(model, **settings or {})
    if processor is None:
        raise ValueError(
            f"The rows have images, but there is no processor with {model.name or 'a loaded model'}. Save one in its "
            "folder, or pass the student's as `processing_class`."
        )
    parts = processor, processor.image_processor
    if unknown := [name for name in settings or () if not any(hasattr(part, name) for part in parts)]:
        raise ValueError(
            f"The processor of {model.name} has no settings {unknown}. See its `preprocessor_config.json`."
        )
    if not hasattr(processor, "image_token") or not hasattr(model.config, "image_token_id"):
        raise ValueError(f"{model.name} does not take an image as tokens in its text, so it is not supported.")
    attention = loading.get("attn_implementation") or attention_name(model.config)
    if "flash" in str(attention) and "token_type_ids" in processor.model_input_names:
        raise ValueError(f"In {model.name} an image's tokens see each other, which flash attention misses. Use `sdpa`.")
    processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
    model.tokenizer, model.eyes = processor.tokenizer, Eyes(processor, model.config)


def sparing_the_tower(config: PeftConfig | None, student: PreTrainedModel) -> PeftConfig | None:
    """Unless the config names a part of the tower, or says itself what to leave out."""
    if config is None or getattr(config, "exclude_modules", True) is not None:
        return config
    tower = tower_names(student)
    if any(name.rpartition(".")[2] in str(config.target_modules) for name in tower):
        return config
    config = copy.deepcopy(config)
    config.exclude_modules = rf"({'|'.join(map(re.escape, tower))})(\..*)?"
    note("The adapter leaves the vision tower alone. To adapt that too, set `lora_vision_tower: true`.")
    return config
