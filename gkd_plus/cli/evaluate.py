"""`gkd-plus eval`."""

import json
from pathlib import Path

import transformers

from ..terminal import table
from ..trainers.bridge import Bridge
from .recipe import Recipe


def evaluate(recipe: Recipe, student: str | None) -> None:
    """The base, the saved student and the teacher, each on its own samples."""
    args, student = recipe.args, student or recipe.args.output_dir
    if Path(student).is_dir() and not any(Path(student).glob("*config.json")):
        raise ValueError(f"There is no saved model in {student}. Train first, or point `--student` at one.")
    _, held_out = recipe.datasets()
    if held_out is None:
        raise ValueError("There is no evaluation data. Set `eval_dataset_name`.")
    args.eval_generate, args.teacher_cache_dir, args.hidden_weight, args.use_vllm = True, None, 0.0, False
    args.lmbda, args.distill_weight = 1.0, args.distill_weight or 1.0  # Rows then need no answers.
    if recipe.job == "seq2seq" and not args.teacher_model_name_or_path:
        args.lmbda = 0.0
    base = recipe.trainer(held_out, held_out, peft_config=recipe.peft_config_if_quantized())
    teacher, results = base.teacher_model, {"base": _sample_metrics(base, "base")}
    if teacher is not None:
        results["teacher"] = _teachers_sample_metrics(base)
        args.teacher_model_init_kwargs = None
    tokenizer = base.processing_class
    del base
    trained = recipe.trainer(
        held_out, held_out, model=student, teacher_model=teacher, processing_class=tokenizer, peft_config=None
    )
    results["student"] = _sample_metrics(trained, "student")
    if trained.is_world_process_zero():
        results = {name: results[name] for name in ("base", "student", "teacher") if name in results}
        Path(args.output_dir, "eval.json").write_text(json.dumps({"format_version": 1, **results}, indent=1))
        print(table(results))


def _teachers_sample_metrics(trainer: Bridge) -> dict[str, float]:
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
