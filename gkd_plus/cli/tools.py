"""`gkd-plus cache`, `eval` and `shrink`."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from ..evaluation.samples import SampleEvaluation
from ..models.shrink import LAYER_MAP, shrink_model
from ..teachers import cache_format
from ..teachers.cache_writer import CacheWriter, Split
from ..teachers.compatibility import describe
from .recipe import Recipe
from .terminal import table


def cache(recipe: Recipe) -> None:
    args = recipe.args
    if not args.teacher_cache_dir or not args.teacher_model_name_or_path:
        raise ValueError("Set `teacher_cache_dir`, the folder to write, and `teacher_model_name_or_path`.")
    if getattr(args, "lmbda", 0) > 0:
        raise ValueError("A cache cannot score the student's own samples. Set `lmbda: 0`.")
    training, held_out = recipe.datasets()
    if not all(hasattr(data, "__len__") for data in (training, held_out) if data is not None):
        raise ValueError("A stream cannot be cached. Turn `dataset_streaming` off for this command.")
    folder, args.teacher_cache_dir = Path(args.teacher_cache_dir), None
    trainer = recipe.trainer(training, held_out, peft_config=recipe.peft_config_if_quantized())
    splits = [Split(len(data), trainer._row_reader(data), sampling) for _, data, sampling in trainer._splits()]
    plan = trainer._plan
    fingerprint = cache_format.teacher_fingerprint(plan.teacher_source, plan.teacher_kwargs)
    writer = CacheWriter(folder, trainer._teacher, args.per_device_eval_batch_size, args.seed)
    manifest = writer.write(splits, plan.teacher, fingerprint)
    if trainer.is_world_process_zero():
        tokens = sum(cache_format.stored_tokens(folder / name) for name in manifest["shards"])
        size = sum((folder / name).stat().st_size for name in manifest["shards"])
        head = (folder / cache_format.HEAD).stat().st_size
        each = size / max(tokens, 1)
        print(f"{folder}: {tokens:,} tokens at {each:,.0f} bytes per token, and a head of {head / 2**20:,.1f} MiB.")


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
        samples = SampleEvaluation(base, "teacher")
        for batch in base.get_eval_dataloader():
            samples.add([] if batch.get("filler") else base._layout.rows(batch))
        results["teacher"] = samples.finish("teacher")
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


def _sample_metrics(trainer: Any, name: str) -> dict[str, float]:
    trainer.remove_callback(transformers.PrinterCallback)
    prefix = f"{name}_sample_"
    metrics = trainer.evaluate(metric_key_prefix=name)
    return {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}


def shrink(teacher: str, output_dir: str, layers: str, encoder_layers: str | None) -> None:
    def choice(text: str) -> Any:
        try:
            return [int(part) for part in text.split(",") if part.strip()] if "," in text else int(text)
        except ValueError:
            raise ValueError(f"Layers must be a count such as 2, or a list such as 0,3,5. Got {text!r}.") from None

    if any(Path(output_dir).glob("*")):
        raise ValueError(f"{output_dir} is not empty. Choose a new folder.")
    wanted = choice(layers), None if encoder_layers is None else choice(encoder_layers)
    info = describe(teacher, None)
    kind = getattr(transformers, (info.config.architectures or [""])[0], transformers.AutoModel)
    with torch.no_grad():
        student = shrink_model(kind.from_pretrained(teacher), *wanted)
    for part in filter(None, (student, info.tokenizer)):
        part.save_pretrained(output_dir)
    kept = {key: value for key, value in getattr(student.config, LAYER_MAP).items() if key != "format_version"}
    print(f"Saved {student.num_parameters():,} parameters to {output_dir}, keeping {kept}.")
