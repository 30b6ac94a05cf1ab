"""Opens a data set by name or path. Every local data file, however it is reached, goes through `files.read_file`."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import datasets
from datasets import Dataset, DatasetDict, IterableDataset, concatenate_datasets
from datasets.data_files import DataFilesDict, get_data_patterns

from ..core.distributed import note
from .files import COMPRESSIONS, SUFFIXES, is_readable, kind_of, parts_of, read_file

Source: TypeAlias = Dataset | IterableDataset
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "config.json")


def load_source(name: str, split: str, config: str | None = None, streaming: bool = False) -> Source | None:
    """A file, a folder, or whatever `load_dataset` accepts. None if it has no such split.

    A source that has no splits, such as most files, is returned whole.
    """
    path = Path(name).expanduser()
    if path.is_file():
        return _file(path, split, streaming)
    if not path.exists() and (kind_of(path) in SUFFIXES or name.startswith((".", "/", "~"))):
        raise FileNotFoundError(f"There is no data at {path.resolve()}. Relative paths start at the working directory.")
    if _is_saved(path):
        saved = datasets.load_from_disk(str(path))
        chosen = saved.get(split) if isinstance(saved, DatasetDict) else saved
        return chosen.to_iterable_dataset() if streaming and chosen is not None else chosen
    if path.is_dir() and any(map(is_readable, _files_in(path))):
        return _folder(path, split, config, streaming)
    return datasets.load_dataset(name, config, streaming=streaming).get(split)


def has_splits(name: str) -> bool:
    path = Path(name).expanduser()
    return len(parts_of(path)) > 1 if path.is_file() else not (path / "state.json").is_file()


def read_files(paths: Sequence[Path], split: str, streaming: bool) -> Source | None:
    parts = [part for path in paths if (part := _file(path, split, streaming)) is not None]
    return joined(parts) if parts else None


def joined(parts: Sequence[Source]) -> Source:
    """A column that only some parts have is empty in the others."""
    return parts[0] if len(parts) == 1 else concatenate_datasets(list(parts))


def _file(path: Path, split: str, streaming: bool) -> Source | None:
    if not is_readable(path):
        raise ValueError(
            f"Cannot read {path}. Save the data as one of: {', '.join(SUFFIXES)}. Text may be compressed, as "
            f"{', '.join(COMPRESSIONS)}."
        )
    parts = parts_of(path)
    if len(parts) < 2:
        return read_file(path, streaming, parts[0] if parts else None)
    if split == "train":
        note(f"{path.name} holds the splits {parts}. `dataset_train_split` and `dataset_test_split` choose among them.")
    return read_file(path, streaming, split) if split in parts else None


def _is_saved(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def _files_in(folder: Path) -> list[Path]:
    """Without hidden files, and without those that only describe the data."""
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    visible = (
        path for path in found if not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
    )
    return [
        path for path in visible if path.name not in _NOT_DATA and not path.name.upper().startswith(("README", "LICEN"))
    ]


def _folder(folder: Path, split: str, config: str | None, streaming: bool) -> Source | None:
    """`datasets` says which split each file belongs to, from its name or from the folder's data set card."""
    folder, card = folder.absolute(), folder / "README.md"
    if config is not None or (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        splits = datasets.load_dataset_builder(str(folder), config).config.data_files
    else:
        base = glob.escape(str(folder))
        splits = DataFilesDict.from_patterns(get_data_patterns(base), base)
    paths = {str(name): [Path(file) for file in files if is_readable(Path(file))] for name, files in splits.items()}
    if not any(paths.values()):  # Its data are of another kind, such as plain text, beside some JSON about them.
        return datasets.load_dataset(str(folder), config, streaming=streaming).get(split)
    used = {path.resolve() for files in paths.values() for path in files}
    unread = [str(path.relative_to(folder)) for path in _files_in(folder) if path.resolve() not in used]
    if unread and split == "train":
        note(
            f"{len(unread):,} files in {folder} are not read, such as {unread[:5]}. A file is read if it is one of "
            f"{', '.join(SUFFIXES)} and belongs to a split, for instance by having `train` in its name."
        )
    return read_files(paths.get(split, []), split, streaming)
