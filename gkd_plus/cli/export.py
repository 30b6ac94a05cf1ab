"""`gkd-plus export`."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from ..core.distributed import note
from ..core.terminal import printable, table
from ..export.exam import Exam, exam_of
from ..export.gguf import GgufFormat
from ..export.hf import HfFormat
from ..export.runtime import Runtime, Transformers
from ..export.student import load_whole, saved_student, setting_of
from ..generation.settings import Ids
from ..models.loading.compatibility import ModelInfo
from ..output.lock import locked
from ..report.results import read_run
from ..report.steps import steps_table
from ..report.stored import Stored, write_step
from .recipes.further_sets import general_questions
from .recipes.splits import run_of

STUDENT = "student"


class Format(Protocol):
    @property
    def quantize(self) -> str | None: ...

    @property
    def suffix(self) -> str: ...

    def check(self, student: ModelInfo) -> None:
        """Refuses what can be seen without weights."""

    def paths(self, output: Path) -> list[Path]:
        """All that it writes."""

    def write(self, student: ModelInfo, output: Path) -> None: ...

    def running(self, output: Path, context: int) -> AbstractContextManager[Runtime]:
        """`context` is the most tokens in a request and its answer."""


def format_of(name: object, quantize: str | None) -> Format:
    if name not in ("gguf", "hf"):
        raise ValueError(f"`format` is {name!r}. Choose `gguf` for llama.cpp and Ollama, or `hf`.")
    return (GgufFormat if name == "gguf" else HfFormat)(quantize and quantize.lower())


def usual_output(run: Path, kind: Format, name: str = "") -> Path:
    return run / "exports" / f"{name or run.resolve().name}-{kind.quantize or 'whole'}{kind.suffix}"


def refuse_to_overwrite(kind: Format, output: Path) -> None:
    if kind.suffix and (output.suffix != kind.suffix or re.search(r'["\r\n]', output.name)):
        raise ValueError(f"`--output` must name a file that ends in {kind.suffix}, with no quotation mark in it.")
    for path in kind.paths(output):
        if path.exists() or path.is_symlink():
            raise ValueError(f"{path} exists already. Move it away, or name another with `--output`.")


def export(folder: Path, name: str, types: Sequence[str | None], output: Path | None) -> None:
    """`folder` is a run, its `merged/` or one of its checkpoints, or any model's."""
    if not folder.is_dir():
        raise ValueError(f"There is no folder {folder}. Give a run's `output_dir`, or the folder of a model.")
    if output is not None and types[1:]:
        raise ValueError("`--output` names one export. Give one type in `--quantize`, or leave `--output` out.")
    run = run_of(folder) or folder
    checkpoint = folder.name if run != folder and folder.name != "merged" else ""
    student, kinds = saved_student(str(folder), run), [format_of(name, each) for each in dict.fromkeys(types)]
    outputs = [output or usual_output(run, kind, checkpoint) for kind in kinds]
    if getattr(student.config, "quantization_config", None):
        raise ValueError(f"{folder} is quantised already. Export the run that it came from.")
    for kind, path in zip(kinds, outputs, strict=True):
        kind.check(student)
        refuse_to_overwrite(kind, path)
    if (grid := setting_of(run, "quantization_aware")) not in (None, *(kind.quantize for kind in kinds)):
        note(f"Warning: this student was trained for `--quantize {grid}`, and gains nothing from that here.")
    is_recorded, lines = output is None or run_of(folder) is not None, {}  # Another's folder is left as it is.

    def record(title: str, line: Stored) -> None:
        lines[title] = line
        if is_recorded:
            write_step(run, title, line)

    with locked(run, "RUN_DIR") if is_recorded else nullcontext():
        exam = exam_of(run, student, general_questions())
        line, unquantised = examined(exam, student)
        record(checkpoint or STUDENT, line)
        for kind, path in zip(kinds, outputs, strict=True):
            record(str(path), _write_and_score(kind, path, exam, unquantised) | {"type": kind.quantize})
    print_steps(run, lines)
    for kind, path in zip(kinds, outputs, strict=True):
        print(printable(f"Wrote {' and '.join(map(str, kind.paths(path)))}"))


def examined(exam: Exam, model: ModelInfo) -> tuple[Stored, Ids]:
    """As it is saved."""
    return exam.taken_by(Transformers(load_whole(model), model.tokenizer))


def print_steps(folder: Path, more: Stored) -> None:
    run = read_run(folder, history=[])
    print(printable(f"\n{table(steps_table(replace(run, steps_taken=run.steps_taken | more)))}"))


def _write_and_score(kind: Format, output: Path, exam: Exam, unquantised: Ids) -> Stored:
    """The files get their names only once they are whole, and have passed."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".writing-", dir=output.parent) as folder:
        draft = Path(folder, output.name).absolute()
        kind.write(exam.student, draft)
        with kind.running(draft, exam.context) as runtime:
            exam.check(runtime)
            line, _ = exam.taken_by(runtime, unquantised)
        refuse_to_overwrite(kind, output)
        for source, target in reversed(list(zip(kind.paths(draft), kind.paths(output), strict=True))):
            source.rename(target)
    return line | {"bytes": sum(file.stat().st_size for file in (output, *output.glob("*")) if file.is_file())}
