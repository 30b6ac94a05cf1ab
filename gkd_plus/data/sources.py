"""Opens a data set by name or path."""

from pathlib import Path

import datasets
from datasets import Dataset, DatasetDict, IterableDataset

from .files import SUFFIXES, read_file


def load_source(
    name: str, split: str, config: str | None = None, streaming: bool = False
) -> Dataset | IterableDataset | None:
    """A file, a folder from `save_to_disk`, or whatever `load_dataset` accepts. None if it has no such split.

    A file, like a saved `Dataset`, has no splits and is returned whole.
    """
    path = Path(name).expanduser()
    suffix = path.suffix.lower()
    if path.is_file() and suffix in SUFFIXES:
        return read_file(path, streaming)
    if path.is_file() and suffix == ".parquet":
        return datasets.load_dataset("parquet", data_files=str(path), split="train", streaming=streaming)
    if path.is_file():
        raise ValueError(f"Cannot read {name}. Save the data as one of: {', '.join(SUFFIXES)}, .parquet.")
    if not path.exists() and (suffix in (*SUFFIXES, ".parquet") or name.startswith((".", "/", "~"))):
        raise FileNotFoundError(f"There is no data at {path.resolve()}. Relative paths start at the working directory.")
    if not _is_saved(path):
        return datasets.load_dataset(name, config, streaming=streaming).get(split)
    saved = datasets.load_from_disk(str(path))
    chosen = saved.get(split) if isinstance(saved, DatasetDict) else saved
    return chosen.to_iterable_dataset() if streaming and chosen is not None else chosen


def _is_saved(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def has_splits(name: str) -> bool:
    path = Path(name).expanduser()
    return not path.is_file() and not (path / "state.json").is_file()
