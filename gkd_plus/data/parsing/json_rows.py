"""The rows of a JSON file: objects one after another, an array of them, or an object that wraps such arrays."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from ..formats import FORMATS, is_blank
from .json_text import DECODER, MAX_DEPTH, TOO_DEEP, checked_size, dumps

_ROW_KEYS = {names[0] for names in FORMATS.values()}
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")


def wrapper_keys(lines: Iterator[str], name: str) -> list[str]:
    """The keys that hold the rows, if the file is an object like {"train": [...]} and not itself a row."""
    values = [value for _, value, _ in islice(_values(lines, name), 2)]
    if not values or not isinstance(values[0], dict) or _ROW_KEYS & {key.strip().lower() for key in values[0]}:
        return []
    keys = [key for key, rows in values[0].items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    return ["data"] if "data" in keys else keys if len(values) == 1 else []


def json_rows(lines: Iterator[str], name: str, key: str | None) -> Iterator[tuple[str, str]]:
    """Each row's place and its text. `key` is one of the `wrapper_keys`."""
    for line, value, text in _values(lines, name):
        value = value.get(key, value) if key is not None and isinstance(value, dict) else value
        in_array = isinstance(value, list)
        for number, row in enumerate(value if in_array else [value], 1):
            place = f"item {number} of the array in line {line}" if in_array else f"line {line}"
            try:
                if row is not None and not isinstance(row, dict):
                    raise ValueError(f"a row must be an object in braces, not {str(row)[:60]}.")
                if in_array or text.count("[") + text.count("{") > MAX_DEPTH:
                    checked_size(row)
            except ValueError as error:
                raise ValueError(f"{name}, {place}: {error}") from None
            if row and not all(map(is_blank, row.values())):
                yield place, dumps(row) if in_array else text


def _values(lines: Iterator[str], name: str) -> Iterator[tuple[int, Any, str]]:
    """Each with its line and its text. Lines that are whole values are read one at a time, and the rest at once."""
    for number, line in enumerate(lines, 1):
        found = None
        with suppress(ValueError):
            found = list(_decoded(line, name, number))
        yield from _decoded("".join(chain([line], lines)), name, number) if found is None else found


def _decoded(text: str, name: str, line: int) -> Iterator[tuple[int, Any, str]]:
    start = end = 0
    while (at := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, at), at
        try:
            value, end = DECODER.raw_decode(text, start)
        except RecursionError:
            raise ValueError(f"{name}, line {line}: {TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            last = line + text.count("\n", start, error.pos)
            where = "" if last == line else f", in line {last}"
            what = "the file ends before this value does" if error.pos >= len(text.rstrip()) else error.msg + where
            raise ValueError(f"{name}, line {line}: not valid JSON ({what}). Correct it.") from None
        yield line, value, text[start:end]
