"""The training jobs."""

from pathlib import Path
from typing import Any

from transformers import EvalPrediction, PreTrainedTokenizerBase

from ..evaluation.samples import read_samples
from ..evaluation.text import reference_scores
from ..runs.integrity import checkpoint_to_resume
from ..terminal import printable, table
from .recipe import parse_recipe


def train(job: str, argv: list[str] | None = None) -> None:
    recipe = parse_recipe(job, argv)
    args = recipe.args
    training, held_out = recipe.datasets()
    evaluates = args.eval_strategy != "no" or args.eval_on_start or args.do_eval
    trainer = recipe.trainer(training, held_out if evaluates else None)
    if getattr(args, "predict_with_generate", False):
        trainer.compute_metrics = lambda found: text_metrics(trainer.processing_class, found)
    resume = args.resume_from_checkpoint
    if str(resume).lower() in ("true", "false"):  # True may be left in a recipe, so a first run starts afresh.
        resume = str(resume).lower() == "true" and checkpoint_to_resume(args.output_dir) is not None
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(args.output_dir)
    history = trainer.state.log_history
    if (
        evaluates
        and held_out is not None
        and not any("eval_runtime" in e and e["step"] == trainer.state.global_step for e in history)
    ):
        trainer.evaluate()
    trainer.save_state()
    if trainer.is_world_process_zero():
        print(summary(history, Path(args.output_dir) if getattr(args, "eval_generate", False) else None))
        print(f"Saved to {args.output_dir}")


def text_metrics(tokenizer: PreTrainedTokenizerBase, found: EvalPrediction) -> dict[str, float]:
    texts = (tokenizer.batch_decode(ids, skip_special_tokens=True) for ids in (found.predictions, found.label_ids))
    scores = [reference_scores(*pair) for pair in zip(*texts, strict=True)]
    return {
        name: sum(row[name] for row in scores) / len(scores) for name in ("rouge1", "rouge2", "rougeL", "exact_match")
    }


def summary(history: list[dict[str, Any]], run: Path | None) -> str:
    """The first and last evaluations side by side, and one sample from each."""
    found = [entry for entry in history if "eval_runtime" in entry]
    if not found:
        return ""
    ends = {f"step {entry['step']}": entry for entry in (found[0], found[-1])}
    skipped = ("runtime", "per_second", "_time")
    names = [name for name in found[-1] if name.startswith("eval_") and not name.endswith(skipped)]
    lines = ["", table({label: {name: entry.get(name) for name in names} for label, entry in ends.items()})]
    steps = {entry["step"] for entry in ends.values()}
    samples = [s for s in read_samples(run) if s["name"] == "eval" and s["step"] in steps] if run else []
    for index, sample in enumerate(samples):
        row = sample["rows"][0]
        lines += [f"\nPrompt:\n{row['prompt']}"] if index == 0 else []
        lines.append(f"\nStudent at step {sample['step']}:\n{row['completion']}")
    return printable("\n".join(lines) + "\n")
