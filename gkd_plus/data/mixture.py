"""TRL's `datasets:` mixtures, with local files read as they are everywhere else."""

import glob
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import datasets
from datasets import Dataset, ReadInstruction

from .files import is_readable
from .formats import JSON_COLUMN, KEEP_COLUMN, cells_of
from .sources import Source, joined, load_source, read_files


class Part(Protocol):
    """TRL's `DatasetConfig`."""

    path: str
    name: str | None
    data_dir: str | None
    data_files: str | list[str] | dict[str, str] | None
    split: str
    columns: list[str] | None
    fraction: float | None


def load_mixture(parts: Sequence[Part], streaming: bool) -> Source:
    loaded = [_with_columns(_load(part, streaming), part.columns) for part in parts]
    fractions = [part.fraction for part in parts if part.fraction is not None]
    if not fractions:
        return joined(loaded)
    if len(fractions) < len(parts) or streaming:
        raise ValueError("`fraction` must be set for every data set of a mixture or for none, and not for a stream.")
    shares = [fraction / sum(fractions) for fraction in fractions]
    total = min(len(part) / share for part, share in zip(loaded, shares, strict=True) if share > 0)
    return joined([part.select(range(round(share * total))) for part, share in zip(loaded, shares, strict=True)])


def _load(part: Part, streaming: bool) -> Source:
    pieces = [_piece(part, spec.strip(), streaming) for spec in part.split.split("+")]
    return joined(pieces)


def _piece(part: Part, spec: str, streaming: bool) -> Source:
    """`spec` is a split with an optional slice, such as `train[:10%]`."""
    split, builder = spec.partition("[")[0], part.path in ("json", "csv", "parquet")
    folder = Path("" if builder else part.path, part.data_dir or "").expanduser()
    if files := _local_files(part, split, folder):
        whole = read_files(files, split, streaming)
    elif part.data_files is None and folder.exists() and (part.data_dir or not builder):
        whole = load_source(str(folder), split, part.name, streaming)
    else:
        options = {"data_dir": part.data_dir, "data_files": part.data_files, "streaming": streaming}
        return datasets.load_dataset(part.path, part.name, split=spec, **options)
    if whole is None:
        raise ValueError(f"The mixture's part {part.path!r} has no split {split!r}. Set its `split`.")
    if spec == split:
        return whole
    if not isinstance(whole, Dataset):
        raise ValueError(f"The slice {spec!r} cannot be taken of a stream. Use `max_train_samples`.")
    (bounds,) = ReadInstruction.from_spec(spec).to_absolute({split: len(whole)})
    return whole.select(range(len(whole))[bounds.from_ : bounds.to])


def _local_files(part: Part, split: str, folder: Path) -> list[Path]:
    """Empty unless all of the part's `data_files` are local files that we read."""
    given = part.data_files.get(split) if isinstance(part.data_files, dict) else part.data_files
    files = []
    for pattern in [given] if isinstance(given, str) else given or ():
        path = folder / os.path.expanduser(pattern)
        found = [path] if path.is_file() else [Path(name) for name in sorted(glob.glob(str(path), recursive=True))]
        found = [each for each in found if each.is_file()]
        if not found or not all(map(is_readable, found)):
            return []
        files += found
    return files


def _with_columns(dataset: Source, columns: list[str] | None) -> Source:
    if columns is None:
        return dataset
    if JSON_COLUMN not in (dataset.column_names or ()):
        return dataset.select_columns(columns)
    if missing := [name for name in columns if name not in cells_of(next(iter(dataset)))]:
        raise ValueError(f"A part of the mixture lists the `columns` {missing}, which its first row does not have.")
    features = datasets.Features(dataset.features | {KEEP_COLUMN: datasets.Value("string")})
    return dataset.map(lambda row: {KEEP_COLUMN: json.dumps(columns)}, features=features)
