"""Reads JSONL, JSON and CSV files as people save them.

The loaders of `datasets` force one schema on all rows, turn "007" into 7 and "NA" into a null, and cannot name the
line at fault. Here each row travels as JSON text beside its place in the file, and `formats` interprets it.
"""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from datasets import Dataset, Features, IterableDataset, Value

from .formats import JSON_COLUMN, MAX_ROW_SIZE, PLACE_COLUMN, is_blank

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_LINE_LIMIT = 16 * MAX_ROW_SIZE  # Room for JSON escapes and for columns that are not used.

Rows = Iterator[tuple[str, Any]]


def open_text(path: Path) -> TextIO:
    """Open as UTF-8, UTF-16 or UTF-32, with every kind of line end read as a newline."""
    with path.open("rb") as file:
        return path.open(encoding=json.detect_encoding(file.read(4)))


def read_file(path: Path, streaming: bool = False) -> Dataset | IterableDataset:
    features = Features({JSON_COLUMN: Value("string"), PLACE_COLUMN: Value("string")})
    stat = path.stat()
    kwargs = {"name": str(path.resolve()), "stamp": (stat.st_size, stat.st_mtime_ns)}  # The stamp keys the cache.
    if next(_packed(**kwargs), None) is None:  # type: ignore[arg-type]
        raise ValueError(f"{path} has no rows.")
    try:
        return (IterableDataset if streaming else Dataset).from_generator(_packed, features, gen_kwargs=kwargs)
    except Exception as error:
        raise error.__cause__ or error from None


def _packed(name: str, stamp: tuple[int, int]) -> Iterator[dict[str, str]]:
    path = Path(name)
    try:
        with open_text(path) as file:
            for place, row in (
                _csv_rows(file, path) if path.suffix.lower() in (".csv", ".tsv") else _json_rows(file, path)
            ):
                if row is not None and not isinstance(row, dict):
                    raise ValueError(f"{path.name}, {place}: a row must be an object in braces, not {str(row)[:60]}.")
                if row and not all(map(is_blank, row.values())):
                    yield {JSON_COLUMN: json.dumps(row), PLACE_COLUMN: f"{path.name}, {place}"}
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it again with the UTF-8 encoding.") from None


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(_LINE_LIMIT), ""), 1):
        if len(line) == _LINE_LIMIT:
            raise ValueError(f"{path.name}, line {number}: far above the limit of {MAX_ROW_SIZE:,} characters a row.")
        if "\0" in line:
            raise UnicodeError(f"line {number} holds zero bytes")
        yield line


def _json_rows(file: TextIO, path: Path) -> Rows:
    """One object a line, or else one document: an array, or objects that span lines. The suffix is not trusted."""
    first = next((line for line in iter(lambda: file.readline(_LINE_LIMIT), "") if line.strip()), "").strip()
    file.seek(0)
    if first == "{" or first.startswith("[") or (path.suffix.lower() == ".json" and not first.endswith("}")):
        values = list(_json_values(file.read(), path, 0))
    else:
        values = (v for i, line in enumerate(_lines(file, path)) for v in _json_values(line, path, i))  # type: ignore[assignment]
    for line, value in values:
        if isinstance(value, dict) and isinstance(value.get("data"), list) and path.suffix.lower() == ".json":
            value = value["data"]
        if isinstance(value, list):
            yield from ((f"item {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _json_values(text: str, path: Path, lines_before: int) -> Iterator[tuple[int, Any]]:
    decoder, position, line = json.JSONDecoder(strict=False), 0, lines_before + 1
    while position < len(text):
        if text[position] in " \t\n,\ufeff\x1a":
            end = position + 1
        else:
            try:
                value, end = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                place = f"{path.name}, line {lines_before + min(error.lineno, text.rstrip().count(chr(10)) + 1)}"
                raise ValueError(f"{place}: not valid JSON ({error.msg}, column {error.colno}). Correct it.") from None
            yield line, value
        line, position = line + text.count("\n", position, end), end


def _delimiter(header: str, usual: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted([usual, *",;\t|"], key=header.count, reverse=True)  # If a name holds one of the others.
    try:
        return sniffer.sniff(header, delimiters=",;\t|").delimiter
    except csv.Error:  # A single column has none.
        return usual


def _csv_rows(file: TextIO, path: Path) -> Rows:
    lines, skipped, delimiter = _lines(file, path), 0, None
    for header_line in lines:
        skipped += 1
        if header_line.lower().startswith("sep=") and len(header_line) == 6:  # Excel's hint.
            delimiter = header_line[4]
        elif header_line.strip(',;\t| \n"'):
            break
    else:
        return
    delimiter = delimiter or _delimiter(header_line, usual="\t" if path.suffix.lower() == ".tsv" else ",")
    padded = f"{delimiter} " in header_line
    header = [name.strip() for name in next(csv.reader([header_line], delimiter=delimiter, skipinitialspace=True))]
    named = [name.lower() for name in header if name]
    if len(set(named)) < len(named):
        raise ValueError(f"{path.name}, line {skipped}: the header {header} repeats a name. Rename one of the two.")

    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=padded)
    while True:
        place = f"line {skipped + reader.line_num + 1}"
        usual_limit = csv.field_size_limit(MAX_ROW_SIZE)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(
                f"{path.name}, {place}: {error}. Look for a quote that is not closed or doubled."
            ) from None
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        if any(cells[len(header) :]):
            raise ValueError(
                f"{path.name}, {place}: {len(cells)} cells under the {len(header)} of the header {header}. Quote cells "
                f"that contain {delimiter!r}, and remove any title above the header."
            )
        if [cell.strip() for cell in cells] != header:  # Files that were joined repeat it.
            yield place, {name: cell for name, cell in zip(header, cells + [""] * len(header), strict=False) if name}
