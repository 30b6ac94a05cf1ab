"""Opens the rows that a recipe names, and decides which are trained on, which choose, and which give the verdict."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from datasets import Dataset

from ...core.distributed import main_first, note
from ...data.formats import cells_of
from ...data.held_out import Key, key_of, keys_of, prompt_key
from ...data.mixture import load_mixture
from ...data.pairs import NAMES, SENTENCE
from ...data.prepare import Rows
from ...data.sources import has_splits, load_source
from ...data.texts import text_key
from ...encoders.classifier import TEXT
from . import splits
from .further_sets import named_sets, outside_prompts
from .splits import Splits

if TYPE_CHECKING:
    from .recipe import Recipe


@dataclass
class RecipeRows:
    train: Rows
    watched: Rows | None  # Evaluated on while training.
    verdict: Rows | None  # The same, unless those choose a checkpoint or a trial.
    further: dict[str, Rows] = field(default_factory=dict)
    outside: list[dict[str, object]] = field(default_factory=list)  # For the check of forgetting.
    # Hashes of prompts:
    held_out: frozenset[str] = frozenset()
    choosing: frozenset[str] = frozenset()  # Some of those.
    barred: frozenset[str] = frozenset()  # Others that are kept out of training.

    def training_keys(self) -> list[str]:
        """A checksum of each row, unless they are a stream. All ranks must call this."""
        is_table = isinstance(self.train, Dataset)
        return main_first(lambda: keys_of(self.train, lambda row: key_of(cells_of(row))) if is_table else [])


def open_rows(recipe: "Recipe", scored_run: Path | None) -> RecipeRows:
    """`scored_run` is the folder of a run that has trained, whose record of prompts then holds."""
    script, args, size = recipe.script, recipe.args, recipe.mixture.test_split_size
    if bool(script.dataset_name) == bool(recipe.mixture.datasets):
        raise ValueError("Set either `dataset_name`, to a file or a data set, or a `datasets` mixture.")
    if size and script.eval_dataset_name and not args.has_first_rules:
        raise ValueError("`test_split_size` and `eval_dataset_name` both name the evaluation rows. Keep one.")
    rows = main_first(lambda: _rows(recipe, scored_run))
    wants_rows = args.eval_strategy != "no" or args.eval_on_start or recipe.metrics or script.validation_half
    if rows.watched is None and (script.eval_dataset_name or wants_rows):
        raise ValueError(
            f"Evaluation needs data, and there is no split {script.dataset_test_split!r}. Set `eval_dataset_name`, "
            "`test_split_size` or `dataset_test_split`, or turn evaluation off."
        )
    return rows


def _rows(recipe: "Recipe", scored_run: Path | None) -> RecipeRows:
    script, key = recipe.script, _key(recipe)
    train, held_out = _open(recipe)
    further = named_sets(script.eval_datasets, script.dataset_test_split)
    if further and held_out is None and not recipe.mixture.test_split_size:
        held_out = further.pop(next(iter(further)))
    has_rows_to_spare = hasattr(train, "__len__") and len(train) >= 10 and recipe.mixture.test_split_size is None
    if recipe.job == "classifier" and held_out is None and has_rows_to_spare:
        recipe.mixture.test_split_size = min(0.1, 1000 / len(train))
        note("Up to a tenth of the rows are held out to score the student. `test_split_size: 0` trains on all.")
    split = _split(recipe, train, held_out, scored_run)
    train, held_out = (
        first_rows(split.train, script.max_train_samples),
        first_rows(split.held_out, script.max_eval_samples),
    )
    further = {name: first_rows(each, script.max_eval_samples) for name, each in further.items()}
    outside = outside_prompts(script.forgetting_check, script.dataset_test_split)
    rows = RecipeRows(train, held_out, held_out, further, outside, held_out=split.keys)
    if scored_run is None:
        rows.barred = recipe.barred.union(*(splits.prompts_of(each, key) for each in further.values())) - split.keys
    else:
        rows.barred = splits.recorded_prompts(scored_run, "barred")
    if rows.barred:
        rows.train = splits.without_prompts(train, rows.barred, key)
    if scored_run is not None:
        unseen = partial(splits.without_trained_prompts, key=key, recorded=splits.recorded_split(scored_run))
        rows.further = {name: unseen(Splits(rows.train, each)).held_out for name, each in further.items()}
    if held_out is not None:
        _divide(recipe, rows, scored_run)
    return rows


def _divide(recipe: "Recipe", rows: RecipeRows, scored_run: Path | None) -> None:
    key, chooses = _key(recipe), recipe.args.load_best_model_at_end or recipe.script.validation_half
    if scored_run is not None:
        rows.choosing = splits.recorded_prompts(scored_run, "choosing")
    elif checkpoint := recipe.checkpoint():  # Its best score so far is of the rows that it began with.
        rows.choosing = splits.recorded_prompts(checkpoint.parent, "choosing")
    elif chooses:
        rows.choosing = splits.choosing_prompts(rows.watched, key, recipe.group_by)
    if rows.choosing:
        rows.watched, rows.verdict = splits.halves(rows.watched, key, rows.choosing)
        rows.further = {name: splits.halves(each, key, rows.choosing)[1] for name, each in rows.further.items()}
    if recipe.group_by:
        splits.note_uneven_groups(rows.train, rows.verdict, recipe.group_by)


def _key(recipe: "Recipe") -> Key:
    columns, text_field = recipe.args.dataset_columns, getattr(recipe.args, "dataset_text_field", "text")
    if recipe.is_of_an_encoder:
        names = (*NAMES["question"], *SENTENCE) if recipe.job == "embedding" else TEXT
        return partial(text_key, columns=columns, names=("text",) if "text" in (columns or {}) else names)
    return partial(prompt_key, columns=columns, text_field=text_field)


def _open(recipe: "Recipe") -> tuple[Rows, Rows | None]:
    script, mixture = recipe.script, recipe.mixture
    streaming = script.dataset_streaming or mixture.streaming
    if streaming and mixture.test_split_size:
        raise ValueError("`test_split_size` cannot split a stream. Use `eval_dataset_name`.")
    held_out = load_source(script.eval_dataset_name, script.dataset_test_split) if script.eval_dataset_name else None
    if not script.dataset_name:
        return load_mixture(mixture.datasets, streaming), held_out
    train = load_source(script.dataset_name, script.dataset_train_split, script.dataset_config, streaming)
    if train is None:
        raise ValueError(f"The data set has no split {script.dataset_train_split!r}. Set `dataset_train_split`.")
    if has_splits(script.dataset_name) and not (script.eval_dataset_name or mixture.test_split_size):
        held_out = load_source(script.dataset_name, script.dataset_test_split, script.dataset_config, streaming)
    return train, held_out


def _split(recipe: "Recipe", train: Rows, held_out: Rows | None, scored_run: Path | None) -> Splits:
    args, script, size, key = recipe.args, recipe.script, recipe.mixture.test_split_size, _key(recipe)
    recorded = None if scored_run is None else splits.recorded_split(scored_run)
    if size and not args.has_first_rules:
        if scored_run is not None and not recorded and splits.rules_of_run(scored_run):
            raise ValueError(
                f"The run in {scored_run} has no record of held-out prompts, so `test_split_size` may pick "
                "rows that it was trained on. Name unseen rows with `eval_dataset_name`."
            )
        return splits.split_by_hash(train, size, key, recorded, recipe.group_by)
    if size:
        train, drawn = splits.split_at_random(train, size, args.seed, is_mixture=not script.dataset_name)
        held_out = drawn if held_out is None else held_out
    if held_out is None:
        return Splits(train)
    if args.has_first_rules or scored_run is not None:
        if scored_run is not None and recorded is not None:
            recorded |= splits.recorded_prompts(scored_run, "barred")
        return splits.without_trained_prompts(
            Splits(first_rows(train, script.max_train_samples), held_out), key, recorded
        )
    return splits.without_held_out_prompts(train, first_rows(held_out, script.max_eval_samples), key)


def first_rows(dataset: Rows | None, count: int | None) -> Rows | None:
    if dataset is None or count is None:
        return dataset
    return dataset.take(min(count, len(dataset)) if hasattr(dataset, "__len__") else count)
