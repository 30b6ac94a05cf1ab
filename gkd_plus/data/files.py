"""Reads one data file, compressed or not, as people save it.

The loaders of `datasets` force one schema on all rows, turn "007" into 7 and "NA" into a null, and cannot name the
line at fault. Here each row travels as JSON text beside its place in the file, and `formats` interprets it.
"""

import glob
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from datasets import Dataset, Features, IterableDataset, Value, load_dataset
from fsspec.compression import compr
from fsspec.implementations.local import LocalFileSystem

from ..core.data_rules import CURRENT
from .formats import FOLDER_COLUMN, JSON_COLUMN, PLACE_COLUMN
from .parsing.csv_rows import csv_rows
from .parsing.json_rows import json_rows, wrapper_keys
from .parsing.json_text import MAX_ROW_SIZE, MAX_TEXT

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_ROWS_AT_ONCE = 16  # In memory while the file is copied into Arrow.


def kind_of(path: Path) -> str:
    """The file's suffix, without that of its compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def is_readable(path: Path) -> bool:
    return kind_of(path) in SUFFIXES and (kind_of(path) != ".parquet" or path.suffix.lower() == ".parquet")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open as UTF-8, UTF-16 or UTF-32, with every kind of line end read as a newline."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    if compression not in compr:
        raise ValueError(f"Reading {path.name} needs the package `zstandard`. Install it, or unpack the file.")
    with io.BufferedReader(LocalFileSystem().open(str(path), compression=compression)) as file:
        yield io.TextIOWrapper(file, encoding=json.detect_encoding(file.peek(4)[:4]))


def _lines(file: TextIO, name: str, limit: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limit), ""), 1):
        if len(line) == limit:
            raise ValueError(f"{name}, line {number}: far above the limit of {MAX_ROW_SIZE:,} characters a row.")
        if "\0" in line:
            raise UnicodeError(f"line {number} holds zero bytes")
        yield line


@contextmanager
def _data_file(path: Path) -> Iterator[Iterator[str]]:
    try:
        with open_text(path) as file:
            yield _lines(file, path.name, -1 if kind_of(path) == ".json" else MAX_TEXT)  # An array may be one line.
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it again with the UTF-8 encoding.") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"Cannot read {path} ({error}). If it is damaged, fetch or save it again.") from None


def parts_of(path: Path) -> list[str]:
    """The keys of a JSON file that wraps its rows, such as `train` and `test`."""
    if kind_of(path) != ".json":
        return []
    with _data_file(path) as lines:
        return wrapper_keys(lines, path.name)


def read_file(path: Path, streaming: bool = False, part: str | None = None) -> Dataset | IterableDataset:
    """`part` is one of the file's `parts_of`, if it has any."""
    if kind_of(path) == ".parquet":
        return load_dataset("parquet", data_files=glob.escape(str(path.absolute())), split="train", streaming=streaming)
    features = Features({name: Value("string") for name in (JSON_COLUMN, PLACE_COLUMN, FOLDER_COLUMN)})
    stat = path.stat()
    stamp = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, CURRENT  # It keys the cache.
    if next(_packed(str(path), part, stamp), None) is None:
        raise ValueError(f"{path} has no rows.")
    kwargs = {"name": str(path.absolute()), "part": part, "stamp": stamp}
    if streaming:
        return IterableDataset.from_generator(_packed, features, gen_kwargs=kwargs)
    try:
        return Dataset.from_generator(_packed, features, gen_kwargs=kwargs, writer_batch_size=_ROWS_AT_ONCE)
    except Exception as error:
        raise error.__cause__ or error from None


def _packed(name: str, part: str | None, stamp: tuple[int, ...]) -> Iterator[dict[str, str]]:
    path = Path(name)
    delimiter = {".csv": ",", ".tsv": "\t"}.get(kind_of(path))
    with _data_file(path) as lines:
        for place, text in csv_rows(lines, path.name, delimiter) if delimiter else json_rows(lines, path.name, part):
            yield {JSON_COLUMN: text, PLACE_COLUMN: f"{path.name}, {place}", FOLDER_COLUMN: str(path.parent)}
