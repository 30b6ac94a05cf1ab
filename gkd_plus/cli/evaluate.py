"""`gkd-plus eval`."""

import json
from dataclasses import fields, replace
from pathlib import Path

import transformers

from ..data.prepare import Rows
from ..report.results import read_run
from ..report.summary import summary
from ..setup.encoders import prepared_rows
from ..setup.metric_checks import check_own_metrics
from ..setup.options import upgraded
from ..setup.rollout_options import RewardOptions
from ..trainers.bridge import Bridge
from ..trainers.gkd import GKDConfig, GKDTrainer
from .recipe import Recipe


class _Judge(GKDTrainer):
    """It only evaluates, so it can do without a teacher."""

    needs_teacher = False


def evaluate(recipe: Recipe, student: str | None) -> None:
    """The base, the saved student and any teacher, each on its own samples."""
    student = student or recipe.args.output_dir
    if Path(student).is_dir() and not any(Path(student).glob("*config.json")):
        raise ValueError(f"There is no saved model in {student}. Train first, or point `--student` at one.")
    _, held_out = recipe.datasets()
    if held_out is None:
        raise ValueError("There is no evaluation data. Set `eval_dataset_name` or `test_split_size`.")
    run = Path(recipe.args.output_dir)
    folder = _samples_folder(run, student)
    recipe.args.output_dir = str(folder)
    results = measure_models(recipe, student, held_out)
    if recipe.args.should_save:
        (run / "eval.json").write_text(json.dumps({"format_version": 1, **results}, indent=1))
        print(summary(read_run(folder, afterwards=True)))
        if folder != run:
            print(f"The student is {student}, not this run's own, so its samples are in {folder}.")


def _samples_folder(run: Path, student: str) -> Path:
    """A run's report describes the model that it saved, so the samples of any other are kept apart."""
    is_the_runs = Path(student).resolve() in (run.resolve(), (run / "merged").resolve())
    if is_the_runs or not any(run.glob("*config.json")):
        return run
    return run / "other_students" / Path(student).resolve().name


def measure_models(recipe: Recipe, student: str, held_out: Rows) -> dict[str, dict[str, float]]:
    """Writes each model's samples to the run's folder, and returns its means."""
    recipe = _for_sampling(recipe)
    plan, kind = recipe.plan(None, held_out, quiet=True, needs_teacher=False), _Judge if recipe.job == "gkd" else None
    rows = prepared_rows(plan, held_out, "eval")
    check_own_metrics(plan, rows)
    base = recipe.trainer(rows, rows, kind, peft_config=recipe.peft_config_if_quantized())
    results = {"base": _sample_metrics(base, "base")}
    teachers = {"teacher": teachers_sample_metrics(base)} if base.distillation_parts.writing_teacher else {}
    loaded = {} if plan.student.eyes else {"processing_class": base.processing_class}
    if base.teacher_model is not None:
        loaded["teacher_model"] = base.teacher_model
        recipe.args.teacher_model_init_kwargs = None
    known = base.distillation_parts.teacher_samples
    del base
    trained = recipe.trainer(rows, rows, kind, model=student, peft_config=None, **loaded)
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


def teachers_sample_metrics(trainer: Bridge) -> dict[str, float]:
    sampler = trainer.distillation_parts.evaluation_sampler()
    assert sampler is not None
    samples = trainer.distillation_parts.sample_evaluation(sampler, "teacher")
    for batch in trainer.get_eval_dataloader():
        samples.add([row for row in batch.rows if row.source != "filler"])
    return samples.finish("teacher", 0, Path(trainer.args.output_dir) if trainer.args.should_save else None)


def _sample_metrics(trainer: Bridge, name: str) -> dict[str, float]:
    trainer.remove_callback(transformers.PrinterCallback)
    prefix = f"{name}_sample_"
    metrics = trainer.evaluate(metric_key_prefix=name)
    return {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}
