"""The training jobs."""

from pathlib import Path

from transformers import EvalPrediction, PreTrainedTokenizerBase, Trainer

from ..core.terminal import printable
from ..data.prepare import Rows
from ..evaluation.bounds import missed, outcome
from ..evaluation.samples import means
from ..metrics.text import reference_scores
from ..output.folder import RunFolder
from ..report.card import write_cards
from ..report.results import read_run
from ..report.summary import summary
from ..runs.progress import use_progress_bar
from ..servers.client import ServerError
from .evaluate import measure_models
from .recipes.recipe import PREDICTION_METRICS, Recipe, parse_recipe
from .recipes.splits import RecordsSplit


def train(job: str, argv: list[str] | None = None) -> None:
    recipe = parse_recipe(job, argv)
    args, folder = recipe.args, Path(recipe.args.output_dir)
    training, held_out = recipe.datasets()
    if job != "embedding" and (recipe.metrics or args.metric_for_best_model):
        recipe.check_metrics(recipe.plan(training, held_out, quiet=True), held_out)
    _train_and_save(recipe, training, held_out)
    if recipe.metrics and (recipe.samples is not None or recipe.choosing_keys):
        measure_models(recipe, args.output_dir, recipe.verdict_rows)
    if args.should_save:
        run = read_run(folder)
        if run.models:
            own = RunFolder(folder)
            own.go_on()
            write_cards(own, run, {})  # Now with the scores.
        print(summary(run))
        if recipe.bounds and (student := run.column("student")):
            print(printable(outcome(missed(recipe.bounds, means(student.rows, run.task_metrics)))))
        print(f"Saved to {args.output_dir}")


def _train_and_save(recipe: Recipe, training: Rows, held_out: Rows | None) -> None:
    args, resume = recipe.args, recipe.checkpoint()
    args.resume_from_checkpoint = args.resume_from_checkpoint if resume else False
    if recipe.metrics and recipe.samples is None and not resume:
        args.eval_on_start = True  # The base model's score is what the student's is compared with.
    evaluates = args.eval_strategy != "no" or args.eval_on_start or args.do_eval or bool(recipe.metrics)
    trainer = recipe.trainer(training, held_out if evaluates else None)
    use_progress_bar(trainer)
    if not args.has_first_rules:
        trainer.add_callback(RecordsSplit(trainer.run_folder, recipe.held_out_keys, recipe.choosing_keys))
    if getattr(args, "predict_with_generate", False):
        trainer.compute_metrics = lambda found: text_metrics(trainer.processing_class, found)
    takes_the_last = str(args.resume_from_checkpoint).lower() == "true"
    trainer.train(resume_from_checkpoint=resume and (takes_the_last or str(resume)))
    trainer.save_model(args.output_dir)  # First, so that an evaluation that fails loses nothing.
    trainer.save_state()
    if evaluates and held_out is not None:
        try:
            _evaluate_at_the_end(trainer, scores_teacher=not (recipe.metrics and recipe.choosing_keys))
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
