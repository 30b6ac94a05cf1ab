"""One job at a time writes to a folder. The system lets go of the lock of a job that is killed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def locked(folder: Path, option: str) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".gkd_plus.lock", timeout=0).acquire()
    except Timeout:
        raise ValueError(f"Another job is writing to {folder}. Wait for it, or choose another `{option}`.") from None
    with held:
        yield
