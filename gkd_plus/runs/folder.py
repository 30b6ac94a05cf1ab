"""`output_dir` belongs to one run. What an earlier run wrote there goes to `earlier/N`, and nothing is lost."""

import filecmp
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from ..distributed import note

EARLIER = "earlier"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_UNFINISHED = re.compile(r"(unfinished-)+checkpoint-\d+")
_SAMPLES = re.compile(r".+-(\d+)\.json")
_OF_EVAL = ("base-0.json", "student-0.json")
_RESULTS = re.compile(
    r"merged|gkd_plus_models\.json|trainer_state\.json|(all|train|eval|test)_results\.json"
    r"|eval\.json|report\.html|other_students"
)
_WEIGHTS = re.compile(r"(adapter_model|model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_BESIDE_WEIGHTS = re.compile(
    r"training_args\.bin|README\.md|((adapter|generation|tokenizer|processor|preprocessor|sentence_bert)_)?config\.json"
    r"|tokenizer\.(json|model)|(special_tokens_map|added_tokens|vocab|chat_template|modules)\.json|(merges|vocab)\.txt"
    r"|spiece\.model|chat_template\.jinja|additional_chat_templates|config_sentence_transformers\.json"
    r"|\d_(Pooling|Normalize|Dense)"
)
# A user's own file may have one of these names. One that a run wrote holds one of these marks.
_MARKS = {
    "README.md": (b"generated_from_trainer", b"library_name: peft", b"library_name: sentence-transformers"),
    "config.json": (b'"transformers_version"',),
    "eval.json": (b'"format_version"',),
    "report.html": (b"gkd_plus",),
}


@dataclass
class RunFolder:
    """Only a rank that saves may call its methods."""

    path: Path
    claimed: bool = False
    _own: set[Path] = field(default_factory=set)  # What this trainer wrote before it trained.
    _aside: Path | None = None

    def before_writing(self, file: Path) -> None:
        """For an evaluation that comes before training."""
        if not self.claimed:
            if file.exists() and file not in self._own:
                self._set_aside([file], [])
            self._own.add(file)

    def claim(self, resumed_step: int | None, read_from: Iterable[Path]) -> None:
        """Set aside all that this run would overwrite or be confused with. What it reads is copied, and stays.

        A run that resumes here keeps its checkpoints and samples up to that step.
        """
        entries = sorted(self.path.iterdir())
        model = [path for path in entries if _WEIGHTS.fullmatch(path.name) or _BESIDE_WEIGHTS.fullmatch(path.name)]
        results = [path for path in entries if _RESULTS.fullmatch(path.name)]
        results += _later(entries, _CHECKPOINT, resumed_step)
        results += [path for path in entries if _UNFINISHED.fullmatch(path.name) and resumed_step is None]
        samples = _later(sorted(self.path.glob("samples/*.json")), _SAMPLES, resumed_step)
        # What `gkd-plus eval` drew describes the saved model, which is about to be replaced.
        samples += [path for path in self.path.glob("samples/*.json") if path.name in _OF_EVAL and path not in samples]
        results += [path for path in samples if path not in self._own and _holds(path, (b'"format_version"',))]

        inputs = [path.resolve() for path in read_from if path.exists()]
        # Without weights or results beside them, these are files that the user has put here for this run.
        model_stays = self.path.resolve() in inputs or not (results or any(_WEIGHTS.fullmatch(p.name) for p in model))
        moved: list[Path] = []
        copied: list[Path] = []
        for path in model + results:
            is_users = path.name in _MARKS and not _holds(path, _MARKS[path.name])
            is_read = any(each.is_relative_to(path.resolve()) for each in inputs)
            (copied if is_users or is_read or (model_stays and path in model) else moved).append(path)
        self._set_aside(moved, [path for path in copied if not self._has_copy(path)])
        self.claimed, self._own, self._aside = True, set(), None

    def _has_copy(self, path: Path) -> bool:
        copies = (folder / path.name for folder in self.path.glob(f"{EARLIER}/*"))
        return path.is_file() and any(copy.is_file() and filecmp.cmp(path, copy) for copy in copies)

    def _set_aside(self, moved: list[Path], copied: list[Path]) -> None:
        if not moved and not copied:
            return
        if self._aside is None:
            folders = (self.path / EARLIER / str(number) for number in count(1))
            self._aside = next(folder for folder in folders if not folder.exists())
        for path in moved + copied:
            target = self._aside / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            (shutil.move if path in moved else shutil.copytree if path.is_dir() else shutil.copy2)(path, target)
        if moved:
            note(f"What an earlier run wrote to {self.path} is now in {self._aside}.")
        if copied:
            note(
                f"This run may overwrite {[path.name for path in copied]} in {self.path}. Copies are in {self._aside}."
            )


def _later(paths: list[Path], pattern: re.Pattern[str], step: int | None) -> list[Path]:
    matches = ((path, pattern.fullmatch(path.name)) for path in paths)
    return [path for path, match in matches if match and (step is None or int(match[1]) > step)]


def _holds(path: Path, marks: tuple[bytes, ...]) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        opening = file.read(1 << 20)
    return any(mark in opening for mark in marks)
