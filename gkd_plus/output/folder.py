"""`output_dir` belongs to one run, which lists what it writes. Whatever is in its way goes to `earlier/N`."""

import filecmp
import logging
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from ..core.formats import read_versioned, versioned
from ..core.terminal import printable
from .unlisted import RESULTS, WEIGHTS, files_of_unlisted_run

FILE = "gkd_plus_files.json"
EARLIER = "earlier"
_OF_A_STEP = re.compile(
    r"checkpoint-(\d+)|samples/(?:eval.*|teacher)-(\d+)\.json|completions/completions_(\d+)\.parquet"
)
_UNFINISHED = re.compile(r"(unfinished-)+checkpoint-\d+")

Listing = dict[str, list[int]]  # Each file's size and time, as it was written.


@dataclass
class RunFolder:
    """Only a rank that saves may call its methods."""

    path: Path
    claimed: bool = False
    _own: set[str] = field(default_factory=set)  # What may be replaced, unless somebody has edited it.
    _aside: Path | None = None

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Gives an empty folder. What is written there then moves into the run's, and is listed."""
        self.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=self.path) as place:
            yield Path(place)
            self._take(Path(place))

    def go_on(self) -> None:
        """The listed files are this run's own."""
        self._own = set(self._listed())

    def claim(self, resumed_step: int | None, read_from: Iterable[Path]) -> None:
        """Set aside what an earlier run wrote. What this run reads is copied, and stays.

        A run that resumes here keeps its checkpoints and samples up to that step.
        """
        listed = self._listed()
        drawn_ahead = set() if self.claimed else {name for name in self._own if name.startswith("samples/")}
        names = sorted({*listed, *self._numbered()} - drawn_ahead)
        earlier = [name for name in names if not _goes_on(name, resumed_step)]
        inputs = [path.resolve() for path in read_from if path.exists()]
        read = [name for name in earlier if self._is_read(name, inputs)]
        if checkpoints := [name for name in read if _OF_A_STEP.fullmatch(name)]:
            raise ValueError(
                f"This run reads {self.path / checkpoints[0]}, which would be taken for a checkpoint of its own. "
                "Choose another `output_dir`."
            )
        self._aside = None if self.claimed else self._aside
        self._set_aside([name for name in earlier if name not in read], read)
        if self._aside is not None and (self.path / FILE).exists():
            shutil.copy2(self.path / FILE, self._aside)
        self._store(listed)
        self.claimed, self._own = True, drawn_ahead | set(read)

    def _numbered(self) -> list[str]:
        """What the libraries write, and find again, by its step."""
        found = (self._name(path) for pattern in ("*checkpoint-*", "completions/*") for path in self.path.glob(pattern))
        return [name for name in found if _OF_A_STEP.fullmatch(name) or _UNFINISHED.fullmatch(name)]

    def _is_read(self, name: str, inputs: list[Path]) -> bool:
        path, root = (self.path / name).resolve(), self.path.resolve()
        if path.parent == root and (path.is_dir() or RESULTS.fullmatch(name)):
            return any(each.is_relative_to(path) for each in inputs)
        return any(each in (path, path.parent) for each in inputs) or (root in inputs and name[0].isdigit())

    def _take(self, place: Path) -> None:
        listed, new = self._listed(), files_in(place)
        # Other weights beside the new ones would be loaded in their place.
        homes = {(self.path / name).parent for name in new if WEIGHTS.fullmatch(Path(name).name)}
        rivals = {self._name(path) for home in homes for path in home.glob("*") if WEIGHTS.fullmatch(path.name)}
        in_the_way = [name for name in new if (self.path / name).exists() and not self._is_own(name, listed)]
        in_the_way = [name for name in in_the_way if not filecmp.cmp(place / name, self.path / name, shallow=False)]
        self._set_aside(in_the_way + sorted(rivals - set(new)))
        for name in new:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            listed[name] = _stamp((place / name).replace(self.path / name))
        self._own |= set(new)
        self._store(listed)

    def _is_own(self, name: str, listed: Listing) -> bool:
        return name in self._own and listed.get(name) == _stamp(self.path / name)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _listed(self) -> Listing:
        if (stored := read_versioned(self.path / FILE)) is None:
            return {self._name(path): _stamp(path) for path in files_of_unlisted_run(self.path)}
        inside = (name for name in stored["files"] if not Path(name).is_absolute() and ".." not in Path(name).parts)
        return {name: stored["files"][name] for name in inside if (self.path / name).exists()}

    def _store(self, listed: Listing) -> None:
        files = {name: stamp for name, stamp in sorted(listed.items()) if (self.path / name).exists()}
        partial = self.path / f".{FILE}.partial"
        partial.write_text(versioned({"files": files}))
        partial.replace(self.path / FILE)

    def _set_aside(self, moved: list[str], copied: Iterable[str] = ()) -> None:
        if not (names := [*moved, *copied]):
            return
        is_new = self._aside is None or any((self._aside / name).exists() for name in names)
        if self._aside is None or is_new:
            folders = (self.path / EARLIER / str(number) for number in count(1))
            self._aside = next(folder for folder in folders if not folder.exists())
        for name in names:
            path, target = self.path / name, self._aside / name
            target.parent.mkdir(parents=True, exist_ok=True)
            (shutil.move if name in moved else shutil.copytree if path.is_dir() else shutil.copy2)(path, target)
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.path / parent).rmdir()
        if is_new:
            message = f"What this run would have replaced in {self.path} is now in {self._aside}."
            logging.getLogger("gkd_plus").warning("gkd_plus: %s", printable(message))


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]


def _goes_on(name: str, resumed_step: int | None) -> bool:
    if resumed_step is None:
        return False
    match = _OF_A_STEP.fullmatch(name)
    return int(match[match.lastindex or 0]) <= resumed_step if match else bool(_UNFINISHED.fullmatch(name))
