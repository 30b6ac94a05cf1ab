"""`gkd-plus eval`."""

from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any, cast

from accelerate import Accelerator
from transformers import PreTrainedModel

from ..config.encoders import encoder_of, prepared_rows
from ..config.plan import Plan
from ..config.teacher_entries import TeacherEntry, read_entries
from ..core._compat import outside_student_sharding
from ..core.distributed import main_first, note, together
from ..core.formats import read_versioned, versioned
from ..core.launch import lone_accelerator
from ..core.terminal import printable
from ..data.batching.collator import RowCollator, RowReader
from ..data.batching.lazy_batch import rows_of
from ..data.batching.loader import rank_loader
from ..data.prepare import Rows
from ..evaluation.bounds import missed, outcome
from ..evaluation.checks import check_own_metrics
from ..evaluation.models import Evaluation
from ..generation.of_plan import sampling_of
from ..models.loading.compatibility import describe
from ..models.loading.weights import loading_kwargs
from ..output.folder import RunFolder
from ..report.results import read_run
from ..report.summary import summary
from ..trainers.gkd import GKDConfig
from ..trainers.student import load_student, ready_student
from ..types import Row, Teacher
from ..wiring.parts import build_parts, loaded_with
from ..wiring.planning import make_plan
from .recipes.recipe import Recipe
from .recipes.splits import rules_of_run

_WHOSE = "gkd_plus_student.json"


def evaluate(recipe: Recipe, student: str | None) -> None:
    """The base, the saved student and any teacher, each on its own samples."""
    student = student or recipe.args.output_dir
    if Path(student).is_dir() and not any(Path(student).glob("*config.json")):
        raise ValueError(f"There is no saved model in {student}. Train first, or point `--student` at one.")
    kwargs = loading_kwargs(recipe.args.model_init_kwargs, recipe.args.trust_remote_code)
    describe(student, kwargs)  # One that is missing is named before the base is scored.
    run = Path(recipe.args.output_dir)
    _, held_out = recipe.datasets(scored_run=_run_of(Path(student)) or run)
    if held_out is None:
        raise ValueError("There is no evaluation data. Set `eval_dataset_name` or `test_split_size`.")
    folder, is_own = main_first(lambda: _results_folder(run, student))
    recipe.args.output_dir = str(folder)
    results = measure_models(recipe, student, held_out)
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


def _run_of(student: Path) -> Path | None:
    """The run that saved it, which knows what it was trained on."""
    is_inside = student.name == "merged" or student.name.startswith("checkpoint-")
    folder = student.parent if is_inside else student
    return folder if student.is_dir() and rules_of_run(folder) is not None else None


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


def measure_models(recipe: Recipe, student: str, held_out: Rows) -> dict[str, dict[str, float]]:
    """Writes each model's samples to the run's folder, and returns its means."""
    args, base = recipe.args, recipe.model.model_name_or_path
    if recipe.samples is not None:  # SFT's config has no options for sampling.
        args = GKDConfig.of(args)
        args.eval_metrics, args.max_new_tokens = recipe.samples.eval_metrics, recipe.samples.max_new_tokens
        args.eval_group_by = recipe.group_by
    args.eval_generate, args.teacher_cache_dir, args.micro_batch_tokens = True, None, None
    entries = [_with_base_for_student(each, base, args.model_init_kwargs) for each in read_entries(args)]
    options: dict[str, Any] = {
        "seq2seq": recipe.job == "seq2seq",
        "data": (None, held_out),
        "quiet": True,
        "trains": False,
    }
    plans = {"base": make_plan(args, base, entries, **options)}
    given = None if plans["base"].student.image_inputs else plans["base"].student.tokenizer
    plans["student"], batches = make_plan(args, student, entries, given, **options), _batches(plans["base"], held_out)
    if Path(base).resolve() == _run_of(Path(student).resolve()):
        note("The student was saved over the model that it started from, so there is no base to score.")
        del plans["base"]
    accelerator, folder = lone_accelerator(args), RunFolder(Path(args.output_dir)) if args.should_save else None
    results, teacher, written = dict[str, dict[str, float]](), cast(Teacher | None, None), dict[str, list[int]]()
    for name, plan in plans.items():
        loaded = loaded_with(plan, _whole_student(plan, accelerator), accelerator)
        step, sampling = (
            build_parts(plan, loaded, teacher=teacher).step,
            sampling_of(plan, loaded.student.generation_config),
        )
        evaluation = Evaluation(plan, step, loaded, sampling, args.divergence_spec(), batches, written)
        results[name], teacher = evaluation.scores(name, 0, folder), step.teacher
        if name == "student" and evaluation.teacher_writes:
            results["teacher"] = evaluation.scores("teacher", 0, folder, of_teacher=True)
        del loaded, step, evaluation  # Before the next model loads.
    return results


def _with_base_for_student(entry: TeacherEntry, base: str, kwargs: object) -> TeacherEntry:
    """A student that taught itself is compared with what it started from."""
    entry = replace(entry, teachers=tuple(_with_base_for_student(each, base, kwargs) for each in entry.teachers))
    return replace(entry, kind=None, model=base, init_kwargs=kwargs) if entry.kind else entry


def _batches(plan: Plan, held_out: Rows) -> list[list[Row]]:
    rows, args = prepared_rows(plan, held_out, "eval"), plan.args
    check_own_metrics(plan, rows)
    reader = RowReader(RowCollator(encoder_of(plan, training=False), plan.batches), plan.batches)
    with together():
        return [
            rows_of(batch, plan.batches) for batch in rank_loader(rows, reader, args.eval_batch_size, None, args, False)
        ]


def _whole_student(plan: Plan, accelerator: Accelerator) -> PreTrainedModel:
    """Each rank samples from all of it, however it was sharded in training."""
    with outside_student_sharding(), together():
        model = load_student(plan, plan.student.name).eval().requires_grad_(False)
    if len(model.get_input_embeddings().weight) < plan.student.vocab:  # `chat_template_path` has added tokens.
        model.resize_token_embeddings(plan.student.vocab)
    ready_student(plan, model)
    is_placed = getattr(model, "is_quantized", False) or hasattr(model, "hf_device_map")
    return model if is_placed else model.to(accelerator.device)
