"""Text for a terminal."""

import re
from typing import Any


def printable(text: str) -> str:
    """Data and samples may hold escape sequences, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def table(columns: dict[str, dict[str, Any]]) -> str:
    names = dict.fromkeys(name for column in columns.values() for name in column)

    def cell(value: Any) -> str:
        return "" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)

    rows = [["", *columns], *([name, *(cell(column.get(name)) for column in columns.values())] for name in names)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
