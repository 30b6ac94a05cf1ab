"""A folder that cannot take what a run saves."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

# torch reports a failed write in its own words.
_FULL = ("No space left", "Disk quota exceeded", "File too large", "file write failed", "unexpected pos")


def refuse_unless_writable(folder: Path, size: int) -> None:
    """`size` is the least that the run will save, in bytes."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            pass
    except OSError as error:
        raise OSError(f"Cannot write to {folder} ({error.strerror}). Choose another `output_dir`.") from None
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(
            f"The disk of {folder} has {free / 2**20:,.1f} MiB free, and the trained weights alone need "
            f"{size / 2**20:,.1f} MiB. Make room, or choose another `output_dir`."
        )


@contextmanager
def naming_a_full_disk(folder: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        if not any(words in str(error) for words in _FULL):
            raise
        raise OSError(
            f"Could not save to {folder}, because its disk is full. Make room, or set `save_total_limit`. "
            "`resume_from_checkpoint: true` then goes on from the last whole checkpoint."
        ) from error
