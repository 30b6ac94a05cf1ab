"""The training jobs."""

import re
from collections.abc import Sequence
from pathlib import Path

from accelerate.utils.memory import clear_device_cache
from transformers import EvalPrediction, PreTrainedTokenizerBase, Trainer, TrainerCallback

from ..core.terminal import printable
from ..evaluation.bounds import missed, outcome
from ..evaluation.samples import means
from ..metrics.text import reference_scores
from ..output.folder import RunFolder
from ..report.card import write_cards
from ..report.results import read_run
from ..report.summary import summary
from ..runs.progress import use_progress_bar
from ..servers.client import ServerError
from .measuring import check_further_rows, measure_models
from .measuring_encoders import evaluation_sets
from .recipes.recipe import PREDICTION_METRICS, Recipe
from .recipes.splits import RecordsSplit


def train(recipe: Recipe) -> None:
    recipe.datasets()
    check(recipe)
    rows = recipe.rows
    measures = bool(recipe.metrics and (recipe.samples or rows.choosing or rows.further or rows.outside))
    measures |= recipe.is_of_an_encoder
    train_and_save(recipe, is_measured_later=measures)
    conclude(recipe, measures)


def check(recipe: Recipe, always: bool = False) -> None:
    """What the trainer would find only once its models are loaded, and with `always` the rest too."""
    rows = recipe.rows
    if recipe.is_of_an_encoder:
        evaluation_sets(recipe)
        wanted = recipe.args.metric_for_best_model or "loss"
        if not (wanted.endswith("loss") or (recipe.job == "embedding" and re.search("(cosine|dot)_", wanted))):
            raise ValueError(
                f"`metric_for_best_model` is {wanted!r}, which is not measured during training. Use `loss`, or for "
                "questions and answers `cosine_mrr@10`."
            )
    elif always or recipe.metrics or recipe.args.metric_for_best_model:
        recipe.check_metrics(recipe.plan(rows.train, rows.watched, quiet=True), rows.watched)
        check_further_rows(recipe)


def conclude(recipe: Recipe, measures: bool) -> bool:
    """With `measures`, the saved student is scored on the rows of the verdict. Otherwise its trainer has done that.

    A rank that saves returns whether the student meets `require`.
    """
    args, folder, scores = recipe.args, Path(recipe.args.output_dir), None
    if measures and (recipe.metrics or (recipe.is_of_an_encoder and recipe.rows.verdict is not None)):
        clear_device_cache(garbage_collection=True)
        scores = measure_models(recipe, args.output_dir)["student"]
    if not args.should_save:
        return True
    run = read_run(folder, afterwards=scores is not None)
    if run.models:
        own = RunFolder(folder)
        own.go_on()
        write_cards(own, run, {})  # Now with the scores.
    print(summary(run))
    misses = []
    if recipe.bounds and (student := run.column("student")):
        misses = missed(recipe.bounds, scores or means(student.rows, run.task_metrics))
        print(printable(outcome(misses)))
    print(f"Saved to {folder}")
    return not misses


def train_and_save(recipe: Recipe, callbacks: Sequence[TrainerCallback] = (), is_measured_later: bool = False) -> None:
    """For a recipe whose data are open."""
    args, resume, rows = recipe.args, recipe.checkpoint(), recipe.rows
    args.resume_from_checkpoint = args.resume_from_checkpoint if resume else False
    gives_verdict = bool(recipe.metrics) and not is_measured_later
    if gives_verdict and not resume:
        args.eval_on_start = True  # The base model's score is what the student's is compared with.
    evaluates = args.eval_strategy != "no" or args.eval_on_start or args.do_eval or gives_verdict
    evaluates |= bool(recipe.metrics and recipe.samples)
    trainer = recipe.trainer(rows.train, rows.watched if evaluates else None)
    use_progress_bar(trainer)
    if not args.has_first_rules:
        prompts = {"held_out": rows.held_out, "choosing": rows.choosing, "barred": rows.barred}
        trainer.add_callback(RecordsSplit(trainer.run_folder, prompts))
    for callback in callbacks:
        trainer.add_callback(callback)
    if getattr(args, "predict_with_generate", False):
        trainer.compute_metrics = lambda found: text_metrics(trainer.processing_class, found)
    takes_the_last = str(args.resume_from_checkpoint).lower() == "true"
    trainer.train(resume_from_checkpoint=resume and (takes_the_last or str(resume)))
    trainer.save_model(args.output_dir)  # First, so that an evaluation that fails loses nothing.
    trainer.save_state()
    if evaluates and rows.watched is not None:
        try:
            _evaluate_at_the_end(trainer, scores_teacher=not is_measured_later)
        except ServerError as error:
            raise ServerError(f"{error} The student is trained and saved. Score it with `gkd-plus eval`.") from None
        trainer.save_state()


def _evaluate_at_the_end(trainer: Trainer, scores_teacher: bool) -> None:
    state = trainer.state
    if not any("eval_runtime" in entry and entry["step"] == state.global_step for entry in state.log_history):
        trainer.evaluate()
    if scores_teacher and getattr(trainer.args, "eval_generate", False):
        trainer.teachers_sample_metrics()


def text_metrics(tokenizer: PreTrainedTokenizerBase, found: EvalPrediction) -> dict[str, float]:
    texts = (tokenizer.batch_decode(ids, skip_special_tokens=True) for ids in (found.predictions, found.label_ids))
    scores = [reference_scores(*pair) for pair in zip(*texts, strict=True)]
    return {name: sum(row[name] for row in scores) / len(scores) for name in PREDICTION_METRICS}
