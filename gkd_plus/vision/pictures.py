"""A row's image, which is read and decoded only when it is needed. Pillow is imported only then."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

import datasets
import httpx2
import numpy as np
import xxhash

if TYPE_CHECKING:
    from PIL.Image import Image

_THUMBNAIL = 224, 224
_MOST_BYTES = 200 << 20  # Of a download.


@dataclass(frozen=True, eq=False)
class Picture:
    """`source` is a file, the bytes of one, a URL that may be fetched, or a decoded image."""

    source: "Path | bytes | str | Image"
    most_pixels: int | None = None

    def __str__(self) -> str:
        return f"the image {self.source}" if isinstance(self.source, Path | str) else "an image"

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise ValueError(f"{self} is missing. A relative path starts at the data file's folder.") from None
        except Exception as error:  # Each of Pillow's decoders has errors of its own.
            raise ValueError(f"{self} cannot be used ({error}). Replace it, or remove the row.") from None

    def _encoded(self) -> "Path | io.BytesIO | Image":
        if isinstance(self.source, str):
            return _downloaded(self.source)
        return io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source

    def open(self) -> "Image":
        """In RGB, upright, and on white where it is transparent."""
        from PIL import Image, ImageOps

        with self._reading():
            encoded = self._encoded()
            image = encoded if isinstance(encoded, Image.Image) else Image.open(encoded)  # This reads only its header.
            if self.most_pixels and image.width * image.height > self.most_pixels:
                raise ValueError(
                    f"it has {image.width:,} by {image.height:,} pixels, which is above `max_image_pixels`"
                )
            image = ImageOps.exif_transpose(image)
            if image.mode in ("I", "F"):
                raise ValueError("its 32-bit values have no known range")
            if image.mode.startswith("I;16"):  # `convert` would clip these.
                if 0 < (brightest := int(np.asarray(image).max())) < 1 << 12:
                    raise ValueError(f"its 16-bit values reach only {brightest:,}, so it would be nearly black")
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")

    @cached_property
    def digest(self) -> bytes:
        """Of its pixels, wherever and however they are stored."""
        image = self.open()
        return xxhash.xxh3_128_digest(repr(image.size).encode() + image.tobytes())

    def thumbnail(self) -> str:
        """As a `data:` URL."""
        image = self.open()
        image.thumbnail(_THUMBNAIL)
        return data_url(image, "JPEG")


def data_url(image: "Image", kind: str = "PNG") -> str:
    file = io.BytesIO()
    image.save(file, kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def _downloaded(url: str) -> Path:
    """Once, beside the downloads of `datasets`."""
    path = Path(datasets.config.DOWNLOADED_DATASETS_PATH, "gkd_plus_images", xxhash.xxh3_128_hexdigest(url.encode()))
    if not path.is_file():
        content = bytearray()
        with httpx2.stream("GET", url, follow_redirects=True, timeout=60) as reply:
            for piece in reply.raise_for_status().iter_bytes():
                content += piece
                if len(content) > _MOST_BYTES:
                    raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(uuid4().hex)  # Other ranks may be writing it too.
        partial.write_bytes(content)
        partial.replace(path)
    return path
