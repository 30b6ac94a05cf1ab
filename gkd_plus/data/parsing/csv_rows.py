"""The rows of a CSV or TSV file. Every cell stays text."""

import csv
import json
from collections.abc import Iterator
from itertools import islice, tee

from ..formats import COLUMNS, is_blank
from .json_text import MAX_ROW_SIZE

_DELIMITERS = ",;\t|"
_KNOWN = {
    *COLUMNS,
    *"sentence sentence1 text1 question1 premise tokens label query anchor positive negative passage".split(),
}


def csv_rows(lines: Iterator[str], name: str, usual_delimiter: str) -> Iterator[tuple[str, str]]:
    """Each row's line, and its cells as JSON text."""
    lines, top = tee(lines)
    filled = list(islice(((at, line) for at, line in enumerate(top, 1) if line.strip(f'{_DELIMITERS} "\n')), 2))
    del top  # It would hold on to every line.
    if not filled:
        return
    opening = filled[0][1]
    at, line = filled[-1] if _is_title(opening, filled[-1][1], usual_delimiter) else filled[0]
    delimiter = _delimiter(line, usual_delimiter)
    header = _cells(line, delimiter)
    named = [column.lower() for column in header if column]
    if len(set(named)) < len(named):
        raise ValueError(f"{name}, line {at}: the header {header} repeats a name. Rename one of the two.")
    columns = [column or f"column {number}" for number, column in enumerate(header, 1)]

    for number, cells in _records(islice(lines, at, None), name, at, delimiter, padded=f"{delimiter} " in line):
        if any(cells[len(header) :]):
            raise ValueError(
                f"{name}, line {number}: {len(cells)} cells under the {len(header)} of the header {header}. Quote "
                f"cells that contain {delimiter!r}. A title above the header must be one line with one cell."
            )
        if delimiter == "\t" and _may_be_several_rows(cells, len(header)):
            raise ValueError(
                f"{name}, line {number}: a cell opens with a quotation mark, and runs on into lines that look like "
                "rows of their own. Put that cell into quotes and double those inside it, or save the rows as JSONL."
            )
        row = dict(zip(columns, cells + [""] * len(header), strict=False))
        is_header = [cell.strip() for cell in cells] == header  # Files that were joined repeat it.
        closes_fence = cells == ["```"] and opening.startswith("```")  # As a chat assistant writes a table.
        if not is_header and not closes_fence and not all(map(is_blank, row.values())):
            yield f"line {number}", json.dumps(row)


def _records(lines: Iterator[str], name: str, after: int, delimiter: str, padded: bool) -> Iterator[tuple[int, list]]:
    """With the line that each starts on."""
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=padded)
    while True:
        number, usual_limit = after + reader.line_num + 1, csv.field_size_limit(MAX_ROW_SIZE)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(
                f"{name}, line {number}: {error}. Look for a quote that is not closed or doubled."
            ) from None
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        yield number, cells


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))]


def _delimiter(line: str, usual: str) -> str:
    return max([usual, *_DELIMITERS], key=lambda each: len(_cells(line, each)))


def _filled(line: str, usual: str) -> list[str]:
    return [cell.lower() for cell in _cells(line, _delimiter(line, usual)) if cell]


def _is_title(opening: str, below: str, usual: str) -> bool:
    """It has one filled cell. A comma in its words has a space after it, which the header's commas have not."""
    if set(_filled(opening, usual)) & _KNOWN:
        return False
    if (
        opening.startswith(tuple(_DELIMITERS)) and not set(_filled(below, usual)) & _KNOWN
    ):  # pandas gives its index a column without a name.
        return False
    header = _filled(below, usual)
    is_named = bool(set(header) & _KNOWN)
    is_prose = f"{_delimiter(below, usual)} " in below
    words = opening if is_prose or len(header) < 2 else opening.replace(", ", " ")
    return len(_filled(words, usual)) == 1 and (is_named or (len(header) > 1 and not is_prose))


def _may_be_several_rows(cells: list[str], columns: int) -> bool:
    """A plain TSV file quotes nothing, so a quotation mark in it may be text."""
    lines = [line for line in "\t".join(cells).split("\n") if line.strip()]
    return columns > 1 and len(lines) > 1 and all(line.count("\t") == columns - 1 for line in lines)
