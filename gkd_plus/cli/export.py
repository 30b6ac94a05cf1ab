"""`gkd-plus export`."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from ..core.distributed import note
from ..core.terminal import printable, table
from ..export.exam import Exam, exam_of
from ..export.gguf import GgufFormat
from ..export.hf import HfFormat
from ..export.runtime import Runtime, Transformers
from ..export.student import load_whole, saved_student
from ..generation.settings import Ids
from ..models.loading.compatibility import ModelInfo
from ..report.results import read_run
from ..report.steps import steps_table
from ..report.stored import Stored, read_models, write_step
from .recipes.further_sets import general_questions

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


def format_of(name: str, quantize: str | None) -> Format:
    if name not in ("gguf", "hf"):
        raise ValueError(f"The format is {name!r}. Choose `gguf` for llama.cpp and Ollama, or `hf`.")
    return (GgufFormat if name == "gguf" else HfFormat)(quantize and quantize.lower())


def usual_output(run: Path, kind: Format) -> Path:
    return run / "exports" / f"{run.resolve().name}-{kind.quantize or 'whole'}{kind.suffix}"


def refuse_to_overwrite(kind: Format, output: Path) -> None:
    if re.search(r'["\r\n]', output.name) or (kind.suffix and output.suffix != kind.suffix):
        raise ValueError(f"`--output` must name a file that ends in {kind.suffix}, with no quotation mark in it.")
    for path in kind.paths(output):
        if path.exists() or path.is_symlink():
            raise ValueError(f"{path} exists already. Move it away, or name another with `--output`.")


def export(run: Path, name: str, types: Sequence[str | None], output: Path | None) -> None:
    if not run.is_dir():
        raise ValueError(f"There is no folder {run}. Give a run's `output_dir`, or the folder of a model.")
    if output is not None and types[1:]:
        raise ValueError("`--output` names one export. Give one type in `--quantize`, or leave `--output` out.")
    student, kinds = saved_student(str(run)), [format_of(name, each) for each in dict.fromkeys(types)]
    outputs = [output or usual_output(run, kind) for kind in kinds]
    if getattr(student.config, "quantization_config", None):
        raise ValueError(f"{run} is quantised already. Export the run that it came from.")
    for kind, path in zip(kinds, outputs, strict=True):
        kind.check(student)
        refuse_to_overwrite(kind, path)
    trained_for = read_models(run).get("settings", {}).get("`quantization_aware`", "None")
    if trained_for not in ("None", *(kind.quantize for kind in kinds)):
        note(f"Warning: this student was trained for `--quantize {trained_for}`, and gains nothing from that here.")
    exam = exam_of(run, student, general_questions())
    line, unquantised = examined(exam, student)
    write_step(run, STUDENT, line)
    for kind, path in zip(kinds, outputs, strict=True):
        write_step(run, str(path), _write_and_score(kind, path, exam, unquantised))
    print_steps(run)
    for kind, path in zip(kinds, outputs, strict=True):
        print(printable(f"Wrote {' and '.join(map(str, kind.paths(path)))}"))


def examined(exam: Exam, model: ModelInfo) -> tuple[Stored, Ids]:
    """As it is saved."""
    return exam.taken_by(Transformers(load_whole(model), model.tokenizer))


def print_steps(run: Path) -> None:
    print(printable(f"\n{table(steps_table(read_run(run, history=[])))}"))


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
