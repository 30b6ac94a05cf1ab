"""Finds a row's images, and marks their places in its turns."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..data.formats import FOLDER_COLUMN, Example, Item, cells_of, is_blank, read_example, turns_if_any, unpack
from ..data.messages import Message, RowError, parsed
from .pictures import Picture, data_url

MAX_IMAGES = 1000
PLACEHOLDER = "<image>"  # As LLaVA's data spell it.
_COLUMNS = ("image", "images")
_WITH_TURNS = ("messages", "conversations", "prompt", "completion")
_PART_TYPES = ("image", "image_url", "input_image")
# An image's mark is one private character, which no cut can split and no text holds.
_FIRST_MARK = 0x10F000
MARK = re.compile(f"([{chr(_FIRST_MARK)}-{chr(_FIRST_MARK + MAX_IMAGES)}])")
_UNNUMBERED = chr(_FIRST_MARK + MAX_IMAGES)


def marked_images(messages: list[Message]) -> list[int]:
    """Their numbers, in order."""
    return [ord(mark) - _FIRST_MARK for message in messages for mark in MARK.findall(message["content"])]


def without_marks(messages: list[Message]) -> list[Message]:
    return [message | {"content": MARK.sub("", message["content"])} for message in messages]


@dataclass
class _Found:
    cells: dict[str, Any]  # Without the image columns, and with a mark in place of each image part.
    columns: dict[str, str]  # `dataset_columns`, without those for images.
    listed: list[Any]  # From a column.
    parts: list[Any]  # For each image part, its own image or None.


def _found(row: Item, columns: Mapping[str, str] | None) -> _Found:
    own = {name: source for name, source in (columns or {}).items() if name in _COLUMNS}
    others = {name: source for name, source in (columns or {}).items() if name not in own}
    filled, hidden = unpack(row, own), {*_COLUMNS, *(source.strip().lower() for source in own.values())}
    listed = [each for name in own or _COLUMNS for each in _as_list(filled.get(name)) if not is_blank(each)]
    found = _Found({}, others, listed, [])
    with_turns = {*_WITH_TURNS, *(others[name].strip().lower() for name in _WITH_TURNS if name in others)}
    for name, cell in cells_of(row).items():
        plain = str(name).strip().lower()
        if plain in with_turns and isinstance(turns := turns_if_any(cell), list):
            found.cells[name] = [_with_marks(turn, found.parts) for turn in turns]
        elif plain not in hidden:
            found.cells[name] = cell
    return found


def _as_list(cell: Any) -> list[Any]:
    if isinstance(cell, str) and re.match(r'\s*\[\s*["\]]', cell):  # A CSV file can only hold a list as JSON text.
        return parsed({"images": cell}, "images", list)
    return cell if isinstance(cell, list) else [cell]


def _with_marks(turn: Any, images: list[Any]) -> Any:
    if not isinstance(turn, dict) or not isinstance(turn.get("content"), list):
        return turn
    parts = []
    for part in turn["content"]:
        if is_image := isinstance(part, dict) and part.get("type") in _PART_TYPES:
            images.append(next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key)), None))
        parts.append({"type": "text", "text": _UNNUMBERED} if is_image else part)
    return turn | {"content": parts}


def _is_decoded(value: object) -> bool:
    return hasattr(value, "getexif")


def storable(column: list[Any]) -> list[Any]:
    """Cells of mixed shapes are stored as JSON, which would lose a decoded image, a file's bytes or a `Path`."""
    values = [each for cell in column for each in (cell if isinstance(cell, list) else [cell]) if each is not None]
    is_mixed = len({True if _is_decoded(each) else type(each) for each in values}) > 1
    return [_storable(cell, is_mixed) for cell in column]


def _storable(value: Any, as_text: bool) -> Any:
    if isinstance(value, list):
        return value if value and isinstance(value[0], int | float) else [_storable(each, as_text) for each in value]
    if isinstance(value, dict):
        return {key: _storable(each, as_text or value.get("type") in _PART_TYPES) for key, each in value.items()}
    if as_text and isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if as_text and _is_decoded(value):
        return data_url(Picture(value).open())
    return str(value) if isinstance(value, Path) else value


def has_image_column(row: Item) -> bool:
    """Even an empty one."""
    return any(str(name).strip().lower() in _COLUMNS for name in cells_of(row))


def has_images(row: Item, columns: Mapping[str, str] | None) -> bool:
    found = _found(row, columns)
    return bool(found.listed or found.parts)


@dataclass(frozen=True)
class ImageReader:
    most_pixels: int | None = None
    fetches: bool = False

    def read(self, row: Item, columns: Mapping[str, str] | None, text_field: str = "text") -> Example | None:
        """As `read_example`. No image is opened."""
        found = _found(row, columns)
        example = read_example(found.cells, found.columns, text_field)
        asked = [turn["content"] for turn in (example and example.messages) or () if turn["role"] != "assistant"]
        if not (found.listed or found.parts or (has_image_column(row) and PLACEHOLDER in "".join(asked))):
            return example
        if example is None or example.messages is None:
            raise RowError(
                "an image needs a row with turns. Give `messages`, a `prompt` that is a list, or `question`."
            )
        messages, parts = example.messages, found.parts
        if not parts:
            messages = _with_places(messages, len(found.listed))
            parts = [None] * len(marked_images(messages))
        if parts.count(None) != len(found.listed) or len(parts) != len(marked_images(messages)):
            raise RowError(
                f"it has {len(found.listed)} images in its columns, but {parts.count(None)} placeholders for them in "
                "its turns. Give one for each, or none at all to put the images first."
            )
        if len(parts) > MAX_IMAGES:
            raise RowError(f"it has {len(parts):,} images and the limit is {MAX_IMAGES:,}. Split it or remove it.")
        if marked_images([message for message in messages if message["role"] == "assistant"]):
            raise RowError("an assistant's turn holds an image, which a model cannot write. Move it to a user's turn.")
        listed, marks = iter(found.listed), map(chr, range(_FIRST_MARK, _FIRST_MARK + MAX_IMAGES))
        sources = [next(listed) if part is None else part for part in parts]
        messages = [each | {"content": MARK.sub(lambda _: next(marks), each["content"])} for each in messages]
        folder = Path(row.get(FOLDER_COLUMN) or "")
        return replace(example, messages=messages, images=tuple(self._picture(each, folder) for each in sources))

    def _picture(self, source: Any, folder: Path) -> Picture:
        if isinstance(source, dict):  # As `datasets` and OpenAI's API give one.
            source = source.get("bytes") or source.get("path") or source.get("url") or source
        if isinstance(source, str) and source.startswith("data:"):
            source = base64.b64decode(source.partition(",")[2])
        elif isinstance(source, str) and re.match(r"https?://", source, re.I):
            if not self.fetches:
                raise RowError(f"its image is at {source[:80]}. Download it, or set `fetch_image_urls: true`.")
        elif isinstance(source, str | Path):
            source = folder / Path(str(source).strip().removeprefix("file://").replace("\\", "/")).expanduser()
        elif not (isinstance(source, bytes) or _is_decoded(source)):
            raise RowError(f"{str(source)[:80]} is not an image. Give a path, the bytes of a file, or a Pillow image.")
        return Picture(source, self.most_pixels)


def _with_places(messages: list[Message], count: int) -> list[Message]:
    """At each placeholder in the text, or else at the start of the first user turn, where TRL puts them."""
    asked = [i for i, message in enumerate(messages) if message["role"] != "assistant"]
    contents = {i: messages[i]["content"].replace(PLACEHOLDER, _UNNUMBERED) for i in asked}
    if not any(_UNNUMBERED in content for content in contents.values()):
        first = next((i for i in asked if messages[i]["role"] == "user"), asked[0])
        contents[first] = _UNNUMBERED * count + contents[first]
    return [message | {"content": contents.get(i, message["content"])} for i, message in enumerate(messages)]
