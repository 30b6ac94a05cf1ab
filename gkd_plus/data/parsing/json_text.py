"""JSON as it was typed."""

import json
from typing import Any

MAX_ROW_SIZE = 4_000_000  # Characters, or token ids.
MAX_TEXT = 16 * MAX_ROW_SIZE  # Of one row in a file, with room for JSON escapes and for columns that are not used.
MAX_DEPTH = 100
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it or remove it."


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


DECODER = json.JSONDecoder(strict=False, parse_float=TypedNumber, object_pairs_hook=_with_repeats)


def loads(text: str) -> Any:
    try:
        return DECODER.decode(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def dumps(value: Any) -> str:
    """Its numbers stay as they were typed."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{json.dumps(key)}: {dumps(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(dumps, value))}]"
    return value.text if isinstance(value, TypedNumber) else json.dumps(value)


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
