"""The rows of a CSV or TSV file. Every cell stays text."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from .formats import COLUMNS, is_blank
from .json_text import MAX_ROW_SIZE, MAX_TEXT

_DELIMITERS = ",;\t|"
_CELL = re.compile(rf' *"(?:[^"]|"")*"?|[^{_DELIMITERS}]+')  # With any of the delimiters.
_HEADER_WITHIN = 20  # Lines.


def csv_rows(file: TextIO, name: str, usual_delimiter: str) -> Iterator[tuple[str, str]]:
    """Each row's line, and its cells as JSON text."""
    lines = _lines(file, name)
    top = list(islice(lines, _HEADER_WITHIN))
    while top and not any(map(_filled_cells, top)) and (line := next(lines, None)):
        top.append(line)
    hint = next((line[4] for line in top if line.lower().startswith("sep=") and len(line) == 6), None)  # Excel's.
    if (at := _header_index(top)) is None:
        return
    delimiter = hint or _delimiter(top[at], usual_delimiter)
    header = [cell.strip() for cell in next(csv.reader([top[at]], delimiter=delimiter, skipinitialspace=True))]
    named = [column.lower() for column in header if column]
    if len(set(named)) < len(named):
        raise ValueError(f"{name}, line {at + 1}: the header {header} repeats a name. Rename one of the two.")
    columns = [column or f"column {number}" for number, column in enumerate(header, 1)]

    padded = f"{delimiter} " in top[at]
    reader = csv.reader(chain(top[at + 1 :], lines), delimiter=delimiter, strict=True, skipinitialspace=padded)
    while True:
        place = f"line {at + reader.line_num + 2}"
        usual_limit = csv.field_size_limit(MAX_ROW_SIZE)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(f"{name}, {place}: {error}. Look for a quote that is not closed or doubled.") from None
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        if any(cells[len(header) :]):
            raise ValueError(
                f"{name}, {place}: {len(cells)} cells under the {len(header)} of the header {header}. Quote cells "
                f"that contain {delimiter!r}, and remove any title above the header."
            )
        row = dict(zip(columns, cells + [""] * len(header), strict=False))
        is_header = [cell.strip() for cell in cells] == header  # Files that were joined repeat it.
        closes_fence = cells == ["```"] and top[0].startswith("```")  # As a chat assistant writes a table.
        if not is_header and not closes_fence and not all(is_blank(row[column]) for column in header if column):
            yield place, json.dumps(row)


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT), ""), 1):
        if len(line) == MAX_TEXT:
            raise ValueError(f"{name}, line {number}: far above the limit of {MAX_ROW_SIZE:,} characters a row.")
        if "\0" in line:
            raise UnicodeError(f"line {number} holds zero bytes")
        yield line


def _filled_cells(line: str) -> list[str]:
    cells = [] if line.lower().startswith("sep=") else _CELL.findall(line[:10_000])
    return [name for cell in cells if (name := cell.strip(' "\n').lower())]


def _header_index(lines: list[str]) -> int | None:
    """The header may have a title above it, which has fewer cells and none of the known names."""
    # After a cell that spans lines, a line is no longer a row.
    whole = next((index + 1 for index, line in enumerate(lines) if line.count('"') % 2 and index), len(lines))
    filled = {index: cells for index, line in enumerate(lines[:whole]) if (cells := _filled_cells(line))}
    if not filled:
        return None
    first = min(filled)
    for index, cells in filled.items():
        known = sum(cell in COLUMNS for cell in cells)
        # One name alone may be a cell of the data, unless it comes first or after a gap.
        if known > 1 or (known and (index == first or (index - 1 not in filled and len(filled[first]) == 1))):
            return index
    for index, cells in filled.items():
        # A spreadsheet fills a title's line up with empty cells.
        if len(cells) > 1 or lines[index].rstrip("\n")[-1] not in _DELIMITERS:
            return index
    return first


def _delimiter(header: str, usual: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted([usual, *_DELIMITERS], key=header.count, reverse=True)  # If a name holds another one.
    try:
        return sniffer.sniff(header[:10_000], delimiters=_DELIMITERS).delimiter
    except csv.Error:  # A single column has none.
        return usual
