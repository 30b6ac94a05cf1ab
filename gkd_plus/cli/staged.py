"""Runs a recipe's stages in order, and goes on at the first that is not finished."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from accelerate.utils.memory import clear_device_cache
from transformers import TrainerCallback, TrainingArguments

from ..answering.questions import Question, questions
from ..core._compat import outside_student_sharding
from ..core.distributed import (
    gathered,
    leave_the_other_ranks,
    main_first,
    note,
    on_first_rank,
    rank,
    together,
    world_size,
)
from ..core.formats import read_versioned, versioned
from ..data.formats import TEACHERS_ANSWER
from ..data.held_out import key_of
from ..data.messages import Message
from ..output.folder import RunFolder
from ..output.lock import locked
from .cache import fill_cache
from .generate import check_options, write_answers
from .generate_options import generate_options
from .recipes.recipe import Recipe
from .recipes.stages import EXPORT, FILE, GENERATE, SHRINK, Stage
from .shipping_stages import check_shipping, export_stage, score_stages, shrink_stage
from .train import check, conclude, train_and_save

_CHANGE_NO_WEIGHT = ("require", "forgetting_check")


def run_stages(stages: list[Stage]) -> None:
    barred, earlier_run = checked_stages(stages), ""
    with on_first_rank(locked(stages[-1].folder / "stages", "output_dir")):
        for stage in (each for each in stages if each.job != EXPORT):
            with stage.naming():
                if stage.job == GENERATE:
                    _generate(stage, stages[stage.number], barred)
                elif stage.job == SHRINK:
                    following = next(each for each in stages[stage.number :] if each.trains)
                    earlier_run = shrink_stage(stage, _outline(following, barred), earlier_run)
                else:
                    recipe, earlier_run = _train(stage, barred, earlier_run)
            clear_device_cache(garbage_collection=True)
        is_good_enough = conclude(recipe, measures=True)
    if not any(stage.job in (SHRINK, EXPORT) for stage in stages):
        return
    is_first = rank() == 0
    leave_the_other_ranks()  # A conversion may outlast a collective call, and compressed-tensors would make its own.
    if is_first:
        with outside_student_sharding():
            score_stages(stages, recipe)
            for stage in (each for each in stages if each.job == EXPORT):
                with stage.naming():
                    if not is_good_enough:
                        raise ValueError("The student misses `require`, so it is not shipped. `gkd-plus export` would.")
                    export_stage(stage)


def _outline(stage: Stage, barred: frozenset[str]) -> Recipe:
    """With its data open."""
    recipe = stage.outline()
    recipe.barred = barred
    recipe.datasets()
    return recipe


def checked_stages(
    stages: list[Stage], before: Callable[[TrainingArguments], None] = lambda args: None
) -> frozenset[str]:
    """Refuses what can be seen before any stage has run, and returns the prompts that any of them evaluates on."""
    barred = chosen_on = frozenset[str]()
    for stage in (each for each in stages if each.trains):
        with stage.naming():
            recipe = stage.outline()
            if any("parameters" in each.options for each in stages[: stage.number]):  # Pruning mends the widths.
                recipe.args.quantization_aware = None
            before(recipe.args)
            recipe.datasets()
            check(recipe, always=True)
            barred |= recipe.rows.held_out | recipe.rows.barred
            chosen_on |= recipe.rows.choosing if recipe.args.load_best_model_at_end else frozenset()
    if chosen_on & ((recipe.rows.held_out | recipe.rows.barred) - recipe.rows.choosing):
        raise ValueError(
            "A stage would choose its checkpoint on rows that give the last one's verdict. Let all stages hold out the "
            "same rows, with the same `eval_group_by`."
        )
    for stage in (each for each in stages if each.job == GENERATE):
        with stage.naming():
            check_options(generate_options(stage.options, stage.answers))
            if world_size() > 1:
                raise ValueError("It runs in one process. On several ranks, let a training stage set `seq_kd` instead.")
    main_first(partial(check_shipping, stages, recipe))
    return barred


class _WholeRow(Question):
    """The row stays as it is, so that the recipe's `dataset_columns` still apply to it."""

    def answered(self, answer: Message) -> dict[str, Any]:
        return self.cells | {TEACHERS_ANSWER: answer}


def _generate(stage: Stage, following: Stage, barred: frozenset[str]) -> None:
    note(f"{stage.title} writes to {stage.answers}.")
    recipe, options = _outline(following, barred), generate_options(stage.options, stage.answers)
    rows, columns = recipe.rows.train, recipe.args.dataset_columns
    write_answers(options, lambda: (_WholeRow(**vars(x)) for x in questions(rows, columns, options.num_generations)))


@dataclass
class _Record(TrainerCallback):
    """Says what a stage's folder was trained from. A new `run` begins whenever the stage starts afresh."""

    folder: Path
    inputs: str
    run: str

    def write(self, args: TrainingArguments, is_finished: bool) -> None:
        if args.should_save:
            own = RunFolder(self.folder)
            own.go_on()
            with own.writing() as place:
                (place / FILE).write_text(versioned({"inputs": self.inputs, "run": self.run, "finished": is_finished}))

    def on_train_begin(self, args: TrainingArguments, *others: object, **kwargs: object) -> None:
        self.write(args, is_finished=False)  # Only now have the checkpoints of any other run been set aside.


def _opened(stage: Stage, barred: frozenset[str]) -> Recipe:
    recipe = stage.recipe()
    recipe.barred = barred
    recipe.datasets()
    return recipe


def _train(stage: Stage, barred: frozenset[str], earlier_run: str) -> tuple[Recipe, str]:
    recipe = _opened(stage, barred)
    options = {name: value for name, value in stage.options.items() if name not in _CHANGE_NO_WEIGHT}
    inputs = key_of(options, recipe.rows.training_keys(), earlier_run)
    stored = gathered([read_versioned(stage.folder / FILE) or {}])[0]
    goes_on = stored.get("inputs") == inputs
    record = _Record(stage.folder, inputs, stored["run"] if goes_on else gathered([uuid4().hex])[0])
    if goes_on and stored["finished"]:
        note(f"{stage.title} is finished already, in {stage.folder}.")
        return recipe, record.run
    changed = ", since its options, its data or an earlier stage have changed" if stored and not goes_on else ""
    note(f"{stage.title} {'goes on' if goes_on else 'begins'} in {stage.folder}{changed}.")
    if getattr(recipe.args, "teacher_cache_dir", None) and not goes_on:
        fill_cache(recipe)
        recipe = _opened(stage, barred)  # Under DeepSpeed, a trainer needs a config that no accelerator has used.
    recipe.args.resume_from_checkpoint = goes_on
    train_and_save(recipe, [record], is_measured_later=True)
    with together():
        record.write(recipe.args, is_finished=True)
    return recipe, record.run
