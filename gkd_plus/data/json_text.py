"""JSON as it was typed, read a value at a time."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

MAX_ROW_SIZE = 4_000_000  # Characters, or token ids.
MAX_TEXT = 16 * MAX_ROW_SIZE  # Of one row in a file, with room for JSON escapes and for columns that are not used.
MAX_DEPTH = 100
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it or remove it."
_BETWEEN_VALUES = " \t\n,\ufeff\x1a"
_CHUNK = 1 << 16


class TypedNumber(float):
    """A number whose text is how it was typed, so that an answer of 1.10 does not become 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _with_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The last value under a key counts, as usual. An earlier one stays too, so that it is named as unused."""
    cells = dict(pairs)
    if len(cells) < len(pairs):
        cells |= {f"{key} (repeated)": value for key, value in pairs if value != cells[key]}
    return cells


def loads(text: str) -> Any:
    try:
        return json.loads(text, strict=False, parse_float=TypedNumber, object_pairs_hook=_with_repeats)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def checked_size(value: object) -> int:
    """Its characters and token ids. Raises for one that is nested too deep."""
    size, level = 0, [value]
    for _ in range(MAX_DEPTH + 1):
        inside: list[object] = []
        for each in level:
            if isinstance(each, str) or (isinstance(each, list) and each and isinstance(each[0], int)):
                size += len(each)
            elif isinstance(each, dict | list):
                inside += each.values() if isinstance(each, dict) else each
        if not inside:
            return size
        level = inside
    raise ValueError(TOO_DEEP)


class Scanner:
    """Walks through a text of JSON values. It holds only the current one, so an array may be of any length."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.text, self.at, self.line = file, "", 0, 1
        self._decoder = json.JSONDecoder(strict=False)

    def _read_more(self) -> bool:
        more = self.file.read(max(_CHUNK, len(self.text) - self.at))
        self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, end), end

    def peek(self) -> str:
        """The next character that is not between values, or "" at the end."""
        while self.at < len(self.text) or self._read_more():
            if self.text[self.at] not in _BETWEEN_VALUES:
                return self.text[self.at]
            self._advance(self.at + 1)
        return ""

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._advance(self.at + 1)
        return found

    def value(self) -> tuple[Any, str]:
        """The next value, and its text."""
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self.text, self.at)
                text = self.text[self.at : end]
                # A number may go on in the next chunk.
                if not isinstance(value, int | float) or end < len(self.text) - 2 or not self._read_more():
                    self._advance(self.at + len(text))
                    return value, text
            except RecursionError:
                raise ValueError(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_short and len(self.text) - self.at > MAX_TEXT:
                    raise ValueError(f"far above the limit of {MAX_ROW_SIZE:,} characters a row.") from None
                if not (cut_short and self._read_more()):
                    raise ValueError(f"not valid JSON ({error.msg}). Correct it.") from None

    def inside(self, closing: str) -> Iterator[None]:
        """Yields before each entry of the array or object that has just been opened."""
        while not self.take(closing):
            if not self.peek():
                raise ValueError(f"not valid JSON (the file ends before `{closing}`). Correct it.")
            yield

    def members(self) -> Iterator[str]:
        """Of the object that has just been opened. The caller must consume each key's value."""
        for _ in self.inside("}"):
            key, _text = self.value()
            if not isinstance(key, str) or not self.take(":"):
                raise ValueError("not valid JSON (expected a name and a colon). Correct it.")
            yield key
