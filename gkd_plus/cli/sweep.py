"""`gkd-plus sweep`. Every rank has a study of its own, and they agree, since they all see the same scores."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import optuna
import yaml
from accelerate.utils.memory import clear_device_cache
from optuna.study import StudyDirection
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..core.distributed import note, on_first_rank
from ..core.secrets import without_credentials
from ..core.terminal import printable, table
from ..metrics.direction import lower_is_better
from ..output.folder import RunFolder
from ..output.lock import locked
from ..report.page import sweep_page
from ..report.trials import Sweep, Trial
from ..teachers.local_spec import keeping_teachers
from .help import unknown_option
from .recipes.parser import recipe_and_flags, words_of
from .recipes.recipe import Recipe, for_job, parser_of, recipe_of
from .train import check, conclude, train_and_save

Options = dict[str, Any]
_MOST_TRIALS = 64
_FIRST_STOP = 45  # In percent of a trial's steps. Before that, one that learns slowly may only look hopeless.
_REFUSED = {
    "stages": "Sweep one stage as a recipe of its own.",
    "push_to_hub": "Upload the winner afterwards.",
    "resume_from_checkpoint": "Every trial starts afresh.",
}


@dataclass
class _Grid:
    job: str
    shared: Options
    axes: dict[str, list[str]]  # The words that were given for each option that varies.

    @property
    def folder(self) -> Path:
        return Path(str(self.shared["output_dir"]), "sweep")

    @property
    def points(self) -> list[dict[str, str]]:
        return [dict(zip(self.axes, each, strict=True)) for each in product(*self.axes.values())]

    def options(self, point: dict[str, str]) -> Options:
        folder = self.folder / f"trial-{self.points.index(point) + 1}"
        return self.shared | _as_options(self.job, point) | {"output_dir": str(folder), "validation_half": True}

    def recipe(self, point: dict[str, str]) -> Recipe:
        """With its data open. It evaluates four times, unless it has a schedule of its own."""
        options = self.options(point)
        if options.get("eval_strategy", "no") in ("no", False):
            options |= {"eval_strategy": "steps", "eval_steps": 0.25}
        recipe = recipe_of(self.job, options)
        recipe.datasets()
        return recipe


def sweep(job: str, argv: list[str], stops_early: bool) -> None:
    grid = _read(job, argv)
    metric, is_lowest = _checked(grid)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    pruner = optuna.pruners.MedianPruner(1, _FIRST_STOP) if stops_early else optuna.pruners.NopPruner()
    direction = StudyDirection.MINIMIZE if is_lowest else StudyDirection.MAXIMIZE
    sampler = optuna.samplers.GridSampler(grid.axes, seed=0)
    study, trials = optuna.create_study(sampler=sampler, pruner=pruner, direction=direction), list[Trial]()

    def objective(trial: optuna.Trial) -> float:
        point = {name: str(trial.suggest_categorical(name, words)) for name, words in grid.axes.items()}
        note(f"Trial {trial.number + 1} of {len(grid.points)} has {_said(point)}.")
        trials.append(done := _run(grid.recipe(point), point, _Watch(trial, f"eval_{metric}")))
        clear_device_cache(garbage_collection=True)
        if done.score is None or not done.is_finished:
            raise optuna.TrialPruned
        return done.score

    # Teachers that differ could not all be held at once.
    teachers = nullcontext() if any(name.startswith("teacher_") for name in grid.axes) else keeping_teachers()
    with on_first_rank(locked(grid.folder, "output_dir")):
        with teachers:
            study.optimize(objective)
            if not any(trial.is_finished for trial in trials):
                raise ValueError("Every trial has diverged. Try lower values of `learning_rate`.")
            winner = trials[study.best_trial.number]
            recipe = grid.recipe(winner.values)
            conclude(recipe, measures=True)
        if recipe.args.should_save:
            trials.sort(key=lambda trial: grid.points.index(trial.values))
            _write(grid, Sweep(metric, trials, winner))


def _as_options(job: str, words: dict[str, str]) -> Options:
    """The items of a list stand in one word, with spaces between them."""
    parser, options = parser_of(job), dict[str, Any]()
    for name, word in words.items():
        is_list = name in parser.options and parser.options[name].nargs == "+"
        if not (line := parser.as_in_a_recipe(name, word.split() if is_list else [word])):
            raise ValueError(unknown_option(name, parser.options))
        options |= line
    return options


def _read(job: str, argv: list[str]) -> _Grid:
    options, flags = recipe_and_flags(argv)
    words, parser = words_of(flags), parser_of(job)
    axes = {name: list(dict.fromkeys(each)) for name, each in words.items() if len(each) > 1}
    fixed = _as_options(job, {name: each[0] for name, each in words.items() if len(each) == 1})
    for name in (name for name, each in words.items() if not each):
        fixed |= parser.as_in_a_recipe(name, []) or {name: True}
    shared = for_job(job, options) | fixed
    for name, advice in _REFUSED.items():
        if shared.get(name) or name in axes:
            raise ValueError(f"A sweep takes no `{name}`. {advice}")
    if not shared.get("output_dir") or "output_dir" in axes:
        raise ValueError("A sweep needs one `output_dir`.")
    if not axes:
        raise ValueError("Nothing varies. Give an option several values, such as `--learning_rate 1e-4 1e-3`.")
    if (count := prod(map(len, axes.values()))) > _MOST_TRIALS:
        raise ValueError(f"These values make {count:,} trials, and the limit is {_MOST_TRIALS}. Give fewer.")
    return _Grid(job, shared, axes)


def _checked(grid: _Grid) -> tuple[str, bool]:
    """Refuses any trial that could not run or be compared. Returns the metric, and whether its lowest value wins."""
    seen = set()
    for point in grid.points:
        try:
            recipe = grid.recipe(point)
            check(recipe, always=True)
        except ValueError as error:
            raise ValueError(f"With {_said(point)}: {error}") from error
        seen.add((_metric(recipe), recipe.rows.choosing))
    if len(seen) > 1:
        raise ValueError("These trials would be scored on different rows or by different metrics. Vary other options.")
    return seen.pop()[0]


def _metric(recipe: Recipe) -> tuple[str, bool]:
    """A loss is not chosen unasked, since its scale changes with the very options that are tried."""
    args = recipe.args
    if not recipe.metrics:
        raise ValueError("A sweep compares the students by their task. Set `eval_metrics`.")
    if args.metric_for_best_model not in (None, "loss"):
        return args.metric_for_best_model.removeprefix("eval_"), not args.greater_is_better
    if recipe.samples is not None:  # It draws no samples while it trains.
        return "mean_token_accuracy", False
    name = f"sample_{recipe.metrics[0].rpartition(':')[2]}"
    return name, lower_is_better(name)


@dataclass
class _Watch(TrainerCallback):
    trial: optuna.Trial
    metric: str
    scores: dict[int, float] = field(default_factory=dict)  # By step.
    saved_step: int = 0
    has_stopped: bool = False

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: Options, **_: object
    ) -> None:
        if self.metric not in metrics:
            raise ValueError(f"No validation row has a score for `{self.metric}`. Put another first in `eval_metrics`.")
        self.scores[state.global_step] = metrics[self.metric]
        if 0 < state.global_step < state.max_steps:
            self.trial.report(metrics[self.metric], round(100 * state.global_step / state.max_steps))
            self.has_stopped = control.should_training_stop = self.trial.should_prune()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *others: object, **_: object) -> None:
        self.saved_step = (args.load_best_model_at_end and state.best_global_step) or state.global_step


def _run(recipe: Recipe, point: dict[str, str], watch: _Watch) -> Trial:
    folder = Path(recipe.args.output_dir)
    try:
        train_and_save(recipe, [watch], is_measured_later=True)
    except FloatingPointError:
        note("This trial has diverged.")
        return Trial(folder, point, None, is_finished=False)
    return Trial(folder, point, watch.scores[watch.saved_step], not watch.has_stopped)


def _write(grid: _Grid, found: Sweep) -> None:
    given = grid.options(found.winner.values)
    options = without_credentials(given)
    secrets = [name for name, value in given.items() if options.get(name) != value]
    with RunFolder(grid.folder).writing() as place:
        (place / "best.yaml").write_text(yaml.safe_dump(options, sort_keys=False, allow_unicode=True), encoding="utf-8")
        (place / "sweep.html").write_text(sweep_page(found), encoding="utf-8", errors="replace")
    columns: dict[str, Options] = {
        f"{found.metric}, on the validation rows": {_said(each.values): each.score for each in found.trials},
        "outcome": {_said(each.values): each.outcome for each in found.trials},
    }
    equal = sum(each.is_finished and each.score == found.winner.score for each in found.trials)
    lines = ["", table(columns), f"The best is {_said(found.winner.values)}."]
    lines += [f"{equal} trials have its score, so more validation rows might choose another."] * (equal > 1)
    lines += [f"Its recipe is {grid.folder / 'best.yaml'}, and the page is {grid.folder / 'sweep.html'}."]
    lines += [f"That recipe leaves out the secret in `{name}`." for name in secrets]
    print(printable("\n".join(lines)))


def _said(point: dict[str, str]) -> str:
    return ", ".join(f"{name} {word}" for name, word in point.items())
