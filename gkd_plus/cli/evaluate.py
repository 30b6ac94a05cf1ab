"""`gkd-plus eval`."""

import json
from dataclasses import fields, replace
from itertools import chain, count
from pathlib import Path

import transformers

from ..data.prepare import Rows
from ..distributed import main_first, note
from ..output.folder import RunFolder
from ..report.results import read_run
from ..report.summary import summary
from ..setup.encoders import prepared_rows
from ..setup.metric_checks import check_own_metrics
from ..setup.options import upgraded
from ..setup.rollout_options import RewardOptions
from ..teachers.adapters import find_adapter
from ..teachers.compatibility import describe
from ..teachers.loading import loading_kwargs
from ..trainers.bridge import Bridge
from ..trainers.gkd import GKDConfig, GKDTrainer
from .recipe import Recipe
from .splits import rules_of_run

_WHOSE = "gkd_plus_student.json"


class _Judge(GKDTrainer):
    """It only evaluates, so it can do without a teacher."""

    needs_teacher = False


def evaluate(recipe: Recipe, student: str | None) -> None:
    """The base, the saved student and any teacher, each on its own samples."""
    student = student or recipe.args.output_dir
    if Path(student).is_dir() and not any(Path(student).glob("*config.json")):
        raise ValueError(f"There is no saved model in {student}. Train first, or point `--student` at one.")
    describe(
        student, loading_kwargs(recipe.args.model_init_kwargs, recipe.args.trust_remote_code)
    )  # One that is missing is named before the base is scored.
    run = Path(recipe.args.output_dir)
    _, held_out = recipe.datasets(scored_run=_run_of(Path(student)) or run)
    if held_out is None:
        raise ValueError("There is no evaluation data. Set `eval_dataset_name` or `test_split_size`.")
    folder, is_own = main_first(lambda: _results_folder(run, student))
    recipe.args.output_dir = str(folder)
    results = measure_models(recipe, student, held_out)
    quantization = loading_kwargs(recipe.args.model_init_kwargs, False).get("quantization_config")
    loading = {"quantization": quantization.to_dict()} if quantization else {}  # Of the base and the student.
    if recipe.args.should_save:
        with RunFolder(folder).writing() as place:
            (place / "eval.json").write_text(json.dumps({"format_version": 1, **results, **loading}, indent=1))
            if not is_own:
                (place / _WHOSE).write_text(json.dumps({"format_version": 1, "student": _full_name(student)}))
        print(summary(read_run(folder, afterwards=True)))
        if folder != run:
            print(f"The student is {student}, not this run's own, so its results are in {folder}.")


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
    if (folder / _WHOSE).is_file():
        return bool(json.loads((folder / _WHOSE).read_bytes())["student"] == _full_name(student))
    return not any(folder.glob("samples/student-*.json"))


def measure_models(recipe: Recipe, student: str, held_out: Rows) -> dict[str, dict[str, float]]:
    """Writes each model's samples to the run's folder, and returns its means."""
    recipe = _for_sampling(recipe)
    plan, kind = recipe.plan(None, held_out, quiet=True, needs_teacher=False), _Judge if recipe.job == "gkd" else None
    rows = prepared_rows(plan, held_out, "eval")
    check_own_metrics(plan, rows)
    base = recipe.trainer(rows, rows, kind, peft_config=recipe.peft_config_if_quantized())
    start = Path(recipe.model.model_name_or_path).resolve()
    if is_replaced := start == _run_of(Path(student).resolve()):
        note("The student was saved over the model that it started from, so there is no base to score.")
    results = {} if is_replaced else {"base": _sample_metrics(base, "base")}
    teachers = {"teacher": base.teachers_sample_metrics()} if base.distillation_parts.writing_teacher else {}
    loaded = {} if plan.student.eyes else {"processing_class": base.processing_class}
    if base.teacher_model is not None:
        loaded["teacher_model"] = base.teacher_model
        recipe.args.teacher_model_init_kwargs = None
    known = base.distillation_parts.teacher_samples
    del base
    adapter = None if find_adapter(student, plan.student_kwargs) else recipe.peft_config_if_quantized()
    trained = recipe.trainer(rows, rows, kind, model=student, peft_config=adapter, **loaded)
    trained.distillation_parts.teacher_samples |= known
    return results | {"student": _sample_metrics(trained, "student")} | teachers


def _for_sampling(recipe: Recipe) -> Recipe:
    if recipe.samples is not None:  # SFT's trainer never samples, so GKD's evaluates its student.
        args = upgraded(recipe.args, GKDConfig)
        args.eval_metrics, args.max_new_tokens = recipe.samples.eval_metrics, recipe.samples.max_new_tokens
        args.packing, args.eval_packing, args.loss_type, args.label_smoothing_factor = False, None, "nll", 0.0
        recipe = replace(recipe, job="gkd", args=args, samples=None)
    args = recipe.args
    if kinds := args.teacher_model_kind:  # The student is compared with what it started from.
        base, named = recipe.model.model_name_or_path, args.teacher_model_name_or_path or {}
        if not named:
            args.teacher_model_init_kwargs = args.model_init_kwargs
        args.teacher_model_name_or_path = dict.fromkeys(kinds, base) | named if isinstance(kinds, dict) else base
        args.teacher_model_kind = None
    args.eval_generate, args.teacher_cache_dir, args.hidden_weight, args.use_vllm = True, None, 0.0, False
    args.seq_kd, args.distill_weight, args.metric_for_best_model = False, args.distill_weight or 1.0, None
    for each in fields(RewardOptions):  # Nothing is trained.
        setattr(args, each.name, each.default)
    return recipe


def _sample_metrics(trainer: Bridge, name: str) -> dict[str, float]:
    trainer.remove_callback(transformers.PrinterCallback)
    prefix = f"{name}_sample_"
    metrics = trainer.evaluate(metric_key_prefix=name)
    return {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}
