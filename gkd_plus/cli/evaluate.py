"""`gkd-plus eval`."""

from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from ..core.distributed import main_first
from ..core.formats import read_versioned, versioned
from ..core.terminal import printable
from ..evaluation.bounds import missed, outcome
from ..models.loading.compatibility import describe
from ..models.loading.weights import loading_kwargs
from ..output.folder import RunFolder
from ..report.results import read_run
from ..report.summary import summary
from .measuring import measure_models
from .recipes.parser import words_of
from .recipes.recipe import Recipe, job_of_models
from .recipes.splits import rules_of_run, run_of

_WHOSE = "gkd_plus_student.json"


def evaluate(recipe: Recipe, student: str | None) -> None:
    """The base, the saved student and any teacher, each on its own samples."""
    student = student or recipe.args.output_dir
    if Path(student).is_dir() and not any(Path(student).glob("*config.json")):
        raise ValueError(f"There is no saved model in {student}. Train first, or point `--student` at one.")
    kwargs = loading_kwargs(recipe.args.model_init_kwargs, recipe.args.trust_remote_code)
    describe(student, kwargs)  # One that is missing is named before the base is scored.
    run = Path(recipe.args.output_dir)
    _, held_out = recipe.datasets(scored_run=run_of(Path(student)) or run)
    if held_out is None:
        raise ValueError("There is no evaluation data. Set `eval_dataset_name` or `test_split_size`.")
    folder, is_own = main_first(lambda: _results_folder(run, student))
    recipe.args.output_dir = str(folder)
    results = measure_models(recipe, student)
    quantization = kwargs.get("quantization_config")
    loading = {"quantization": quantization.to_dict()} if quantization else {}  # Of the base and the student.
    if recipe.args.should_save:
        with RunFolder(folder).writing() as place:
            (place / "eval.json").write_text(versioned(results | loading, indent=1))
            if not is_own:
                (place / _WHOSE).write_text(versioned({"student": _full_name(student)}))
        print(summary(read_run(folder, afterwards=True)))
        if folder != run:
            print(f"The student is {student}, not this run's own, so its results are in {folder}.")
    if misses := missed(recipe.bounds, results["student"]):
        raise SystemExit(printable(outcome(misses)) if recipe.args.should_save else 1)
    if recipe.bounds and recipe.args.should_save:
        print(outcome([]))


def job_of_recipe(written: dict[str, Any], flags: list[str], student: str | None) -> str:
    """By its saved student. Any causal model counts as one of `gkd`."""
    given = written | {name: words[0] for name, words in words_of(flags).items() if words}
    with suppress(OSError, ValueError):  # The job itself says what is wrong.
        return job_of_models(student or str(given.get("output_dir")), None)
    return "gkd"


def _full_name(student: str) -> str:
    return str(Path(student).resolve()) if Path(student).exists() else student


def _results_folder(run: Path, student: str) -> tuple[Path, bool]:
    """And whether it is the run's own student. A run's report describes that, so any other's results are kept apart."""
    if Path(student).resolve() in (run.resolve(), (run / "merged").resolve()):
        return run, True
    name = Path(student).resolve().name
    others = (run / "other_students" / (name if number == 1 else f"{name}-{number}") for number in count(1))
    has_trained = any(run.glob("*config.json")) or rules_of_run(run) is not None
    return next(each for each in chain([] if has_trained else [run], others) if _is_free_for(student, each)), False


def _is_free_for(student: str, folder: Path) -> bool:
    if stored := read_versioned(folder / _WHOSE):
        return bool(stored["student"] == _full_name(student))
    return not any(folder.glob("samples/student-*.json"))
