"""The stages that shrink and export a student, and the report's line for each stage."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any
from uuid import uuid4

from ..core._compat import outside_student_sharding
from ..core.distributed import gathered, main_first, note
from ..core.formats import read_versioned, versioned
from ..data.held_out import key_of
from ..export.exam import exam_of
from ..export.student import saved_student
from ..models.loading.compatibility import describe
from ..models.loading.hub import hub_kwargs
from ..pruning.shapes import config_for, shapes_near
from ..report.stored import read_steps, write_step
from .export import STUDENT, Format, examined, export, format_of, print_steps, refuse_to_overwrite, usual_output
from .recipes.recipe import Recipe
from .recipes.stages import EXPORT, FILE, SHRINK, Stage
from .shrink import Size, shrink, shrinker


def _size(stage: Stage) -> Size:
    return Size(**{name: value for name, value in stage.options.items() if name != "teacher"})


def _formats(stage: Stage) -> list[Format]:
    given = stage.options.get("quantize")
    types = given if isinstance(given, list) else [given]
    if not isinstance(stage.options.get("output", ""), str) or (types[1:] and "output" in stage.options):
        raise ValueError("`output` must be a path, and names one export. Give one type in `quantize` with it.")
    return [format_of(stage.options.get("format"), None if each is None else str(each)) for each in types]


def _hub(recipe: Recipe) -> dict[str, Any]:
    """How the first student's files are found."""
    return hub_kwargs(recipe.args.model_init_kwargs) | {"trust_remote_code": recipe.args.trust_remote_code}


def check_shipping(stages: list[Stage], last: Recipe) -> None:
    """On the first student's config, with the shape that any pruning gives it."""
    shrunk = None
    for stage in (each for each in stages if each.job in (SHRINK, EXPORT)):
        with stage.naming():
            if stage.job == SHRINK:
                info, size = describe(stage.first_student, _hub(last)), _size(stage)
                shrinker(info, size)
                shrunk = size.parameters and config_for(info.config, shapes_near(info.config, size.count)[0], [0])
                continue
            student = saved_student(stage.first_student, kwargs=_hub(last))
            for kind in _formats(stage):
                kind.check(replace(student, config=shrunk or student.config))
                refuse_to_overwrite(kind, next(filter(partial(_is_free, kind), _outputs(stage, kind))))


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
                **_hub(following),
            )
        (stage.folder / FILE).write_text(versioned({"inputs": inputs, "run": run, "finished": True}))
        return run

    return gathered([main_first(work)])[0]


def score_stages(stages: list[Stage], last: Recipe) -> None:
    """On the rows of the verdict."""
    run = stages[-1].folder
    if not last.metrics or last.job == "seq2seq" or describe(last.base, None).takes_images:
        return
    folders = {"start": Path(last.base)}
    for stage in (each for each in stages if each.folder != run and (each.trains or each.job == SHRINK)):
        folders[f"stage {stage.number} ({stage.job})"] = stage.folder / ("student" if stage.job == SHRINK else "")
    exam = exam_of(run, saved_student(str(run), run), [])
    for name, folder in (folders | {STUDENT: run}).items():
        if name in read_steps(run) or (name == STUDENT and not stages[-1].trains):  # An export scores the last itself.
            continue
        model = saved_student(str(folder), folder, _hub(last))
        if model.vocab > max(map(max, exam.prompts)):  # A later stage may have added tokens.
            write_step(run, name, examined(exam, model)[0])
    if stages[-1].trains:
        print_steps(run, {})


def _outputs(stage: Stage, kind: Format) -> Iterator[Path]:
    """What is there already stays, and the new export then gets a number."""
    wanted = Path(stage.options.get("output") or usual_output(stage.folder, kind))
    stem = wanted.name.removesuffix(kind.suffix)
    return chain([wanted], (wanted.with_name(f"{stem}-{number}{kind.suffix}") for number in count(2)))


def _is_free(kind: Format, output: Path) -> bool:
    return not any(path.exists() for path in kind.paths(output))


def export_stage(stage: Stage) -> None:
    for kind in _formats(stage):
        done = [name for name, line in read_steps(stage.folder).items() if line.get("type", "") == kind.quantize]
        output = next(each for each in _outputs(stage, kind) if _is_free(kind, each) or str(each) in done)
        if _is_free(kind, output):
            export(stage.folder, stage.options["format"], [kind.quantize], output)
        else:
            note(f"{stage.title} is finished already, in {output}.")
