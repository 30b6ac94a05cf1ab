"""The rows of a JSON file: objects one after another, an array of them, or an object that wraps such arrays."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TextIO

from .formats import FORMATS, is_blank
from .json_text import MAX_DEPTH, Scanner, checked_size

_ROW_KEYS = {names[0] for names in FORMATS.values()}


def wrapper_keys(file: TextIO) -> list[str]:
    """The keys that hold the rows, if the file is an object like {"train": [...]} and not itself a row."""
    scanner, keys = Scanner(file), []
    with suppress(ValueError):  # Reading the rows will say what is wrong, and where.
        for key in scanner.members() if scanner.take("{") else ():
            if key.strip().lower() in _ROW_KEYS:
                return []
            if not scanner.take("["):
                scanner.value()
                continue
            if scanner.peek() == "{":
                keys.append(key)
            for _ in scanner.inside("]"):
                scanner.value()
        if scanner.peek():  # More objects follow, so each is a row.
            keys = [key for key in keys if key == "data"]
    return ["data"] if "data" in keys else keys


def json_rows(file: TextIO, name: str, key: str | None) -> Iterator[tuple[str, str]]:
    """Each row's line and its own text. `key` is one of the `wrapper_keys`."""
    scanner = Scanner(file)
    try:
        while scanner.peek():
            if key is not None and scanner.take("{"):
                for each in scanner.members():
                    for row in _values(scanner, check=each == key):
                        if each == key:
                            yield row
            else:
                yield from _values(scanner, check=True)
    except UnicodeError:
        raise
    except ValueError as error:
        raise ValueError(f"{name}, line {scanner.line}: {error}") from None


def _values(scanner: Scanner, check: bool) -> Iterator[tuple[str, str]]:
    """The next value, or the entries of the next array."""
    in_array = scanner.take("[")
    for number, _ in enumerate(scanner.inside("]") if in_array else [None], 1):
        scanner.peek()
        place = f"line {scanner.line}, item {number}" if in_array else f"line {scanner.line}"
        row, text = scanner.value()
        if not check or row is None:
            continue
        if not isinstance(row, dict):
            raise ValueError(f"a row must be an object in braces, not {text[:60]}.")
        if text.count("[") + text.count("{") > MAX_DEPTH:
            checked_size(row)
        if not all(map(is_blank, row.values())):
            yield place, text
