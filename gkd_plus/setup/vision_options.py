"""The options for rows with images."""

from dataclasses import dataclass
from typing import Any

from ..data.images import ImageReader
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
