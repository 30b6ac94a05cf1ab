"""The stages that shrink and export a student, and the report's line for each stage."""

import shutil
from itertools import chain, count
from pathlib import Path
from uuid import uuid4

from ..core._compat import outside_student_sharding
from ..core.distributed import gathered, main_first, note
from ..core.formats import read_versioned, versioned
from ..data.held_out import key_of
from ..export.exam import exam_of
from ..export.student import saved_student
from ..models.loading.compatibility import describe
from ..report.stored import read_steps, write_step
from .export import STUDENT, Format, examined, export, format_of, print_steps, refuse_to_overwrite, usual_output
from .recipes.recipe import Recipe
from .recipes.stages import EXPORT, FILE, SHRINK, Stage
from .shrink import Size, shrink, shrinker


def _size(stage: Stage) -> Size:
    return Size(**{name: value for name, value in stage.options.items() if name != "teacher"})


def _format(stage: Stage) -> Format:
    quantize = stage.options.get("quantize")
    return format_of(str(stage.options.get("format")), None if quantize is None else str(quantize))


def check_stage(stage: Stage) -> None:
    """With the first student in the place of its own."""
    if stage.job == SHRINK:
        shrinker(describe(stage.first_student, None), _size(stage))
        return
    _format(stage).check(saved_student(stage.first_student))
    if (output := stage.options.get("output")) and str(Path(output)) not in read_steps(stage.folder):
        refuse_to_overwrite(_format(stage), Path(output))


def shrink_stage(stage: Stage, following: Recipe, earlier_run: str) -> str:
    """It measures on the training rows of the `following` stage. It returns the id of its run."""
    inputs, student = key_of(stage.options, following.rows.training_keys(), earlier_run), stage.folder / "student"
    run = gathered([uuid4().hex])[0]

    def work() -> str:
        stored = read_versioned(stage.folder / FILE) or {}
        if stored.get("inputs") == inputs and student.is_dir():
            note(f"{stage.title} is finished already, in {student}.")
            return str(stored["run"])
        if student.exists():  # An earlier run's adapter may have it as its base.
            folders = (stage.folder / "earlier" / str(number) for number in count(1))
            shutil.move(student, next(folder for folder in folders if not folder.exists()))
        with outside_student_sharding():
            shrink(
                stage.options["teacher"],
                str(student),
                _size(stage),
                following.rows.train,
                following.args.dataset_columns,
            )
        (stage.folder / FILE).write_text(versioned({"inputs": inputs, "run": run, "finished": True}))
        return run

    return gathered([main_first(work)])[0]


def score_stages(stages: list[Stage], last: Recipe) -> None:
    """On the rows of the verdict, for a recipe that shrinks or exports."""
    run = stages[-1].folder
    ships = any(stage.job in (SHRINK, EXPORT) for stage in stages)
    if not (ships and last.metrics) or last.job == "seq2seq" or describe(last.base, None).takes_images:
        return
    folders = {"start": Path(last.base)}
    for stage in (each for each in stages if each.folder != run and (each.trains or each.job == SHRINK)):
        folders[f"stage {stage.number} ({stage.job})"] = stage.folder / ("student" if stage.job == SHRINK else "")
    exam = exam_of(run, saved_student(str(run)), [])
    for name, folder in (folders | {STUDENT: run}).items():
        if name not in read_steps(run) and (name != STUDENT or stages[-1].trains):  # An export scores the last itself.
            write_step(run, name, examined(exam, saved_student(str(folder)))[0])
    if stages[-1].trains:
        print_steps(run)


def export_stage(stage: Stage) -> None:
    """An earlier student's export stays, and this one then gets a number."""
    run, kind = stage.folder, _format(stage)
    wanted = Path(stage.options.get("output") or usual_output(run, kind))
    stem = wanted.name.removesuffix(kind.suffix)
    for output in chain([wanted], (wanted.with_name(f"{stem}-{number}{kind.suffix}") for number in count(2))):
        if not any(path.exists() for path in kind.paths(output)):
            return export(run, stage.options["format"], [kind.quantize], output)
        if str(output) in read_steps(run):
            return note(f"{stage.title} is finished already, in {output}.")
