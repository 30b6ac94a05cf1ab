"""A recipe's training and evaluation rows, which share no prompt, and the record of which were held out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from datasets import Dataset
from transformers import TrainerCallback, TrainingArguments, set_seed

from ...core.data_rules import FIRST, rules_in_file
from ...core.distributed import note
from ...core.formats import read_versioned, versioned
from ...data.groups import EMPTY, MOST_GROUPS, checked_groups, group_of, groups_in
from ...data.held_out import Key, by_group, chosen, covering, keeping, keys_of, own
from ...data.prepare import Rows
from ...output.folder import RunFolder
from ...report.stored import MODELS
from ...runs.integrity import checkpoints
from ...runs.record import rules_of_checkpoint

FILE = "gkd_plus_split.json"


@dataclass(frozen=True)
class Splits:
    train: Rows
    held_out: Rows | None = None
    keys: frozenset[str] = frozenset()  # Of the prompts that are kept out of training.


def groups_of(rows: Rows, column: str | None, count: int) -> list[str]:
    """Of each of the `count` rows. Without a column they are all in one."""
    if column is None:
        return [""] * count
    groups = keys_of(rows, partial(group_of, column=column))
    checked_groups(groups, column, rows)
    return groups


def split_by_hash(
    rows: Dataset, size: float, key: Key, recorded: frozenset[str] | None, group_by: str | None
) -> Splits:
    keys = keys_of(rows, key)
    held = recorded
    if held is None:
        held = frozenset(covering(chosen(keys, size), by_group(keys, groups_of(rows, group_by, len(keys)))))
    if held.isdisjoint(map(own, keys)):
        raise ValueError(f"The data have none of the prompts that {FILE} says were held out. Set `eval_dataset_name`.")
    train, held_out = keeping(rows, keys, _is_free_of(held)), keeping(rows, keys, lambda each: own(each) in held)
    if neither := len(rows) - len(train) - len(held_out):
        note(f"{neither:,} conversations answer a held-out prompt in an earlier turn, and are left out.")
    return Splits(train, held_out, held)


def _is_free_of(held: frozenset[str]) -> Callable[[str], bool]:
    return lambda key: held.isdisjoint(key.split())


def split_at_random(rows: Dataset, size: float, seed: int, is_mixture: bool) -> list[Dataset]:
    """Under the first data rules. A mixture's split came from numpy's own generator."""
    set_seed(seed)
    return list(rows.train_test_split(size, seed=None if is_mixture else seed).values())


def prompts_of(rows: Rows, key: Key) -> frozenset[str]:
    return frozenset(map(own, keys_of(rows, key))) - {""}


def without_held_out_prompts(train: Rows, held_out: Rows, key: Key) -> Splits:
    held = prompts_of(held_out, key)
    return Splits(without_prompts(train, held, key), held_out, held)


def without_prompts(train: Rows, held: frozenset[str], key: Key) -> Rows:
    if not isinstance(train, Dataset):
        return train.filter(lambda row: held.isdisjoint(key(row).split()))
    kept = keeping(train, keys_of(train, key), _is_free_of(held))
    if len(train) and not len(kept):
        raise ValueError(
            "Every training prompt is also an evaluation prompt, so no score would be of unseen rows. Give "
            "`eval_dataset_name` other prompts, or replace it with `test_split_size`."
        )
    if len(kept) < len(train):
        note(f"{len(train) - len(kept):,} training rows have a prompt of the evaluation set, and are left out.")
    return kept


def without_trained_prompts(splits: Splits, key: Key, recorded: frozenset[str] | None) -> Splits:
    """For a student that is trained already, on all training rows but the `recorded` ones."""
    if not (isinstance(splits.train, Dataset) and isinstance(splits.held_out, Dataset)):
        if recorded is None or not recorded >= {own(each) for each in keys_of(splits.held_out, key)} - {""}:
            note("Warning: the training data are a stream, so the evaluation prompts are not compared with them.")
        return splits
    rows = filter(_is_free_of(recorded or frozenset()), keys_of(splits.train, key))
    trained = {each for keys in rows for each in keys.split()}
    unseen = keeping(splits.held_out, keys_of(splits.held_out, key), lambda each: own(each) not in trained)
    if len(unseen) == len(splits.held_out):
        return splits
    if len(unseen):
        note(f"{len(splits.held_out) - len(unseen):,} evaluation rows have a training prompt, and are left out.")
        return Splits(splits.train, unseen, splits.keys)
    if recorded is not None:
        raise ValueError("This student was trained on every evaluation prompt. Give `eval_dataset_name` others.")
    note("Warning: every evaluation prompt is also a training prompt, so the scores say nothing of unseen ones.")
    return splits


def note_uneven_groups(train: Rows, held_out: Rows, column: str) -> None:
    scored = set(groups_in(held_out, column))
    if not isinstance(train, Dataset):
        return
    trained = set(keys_of(train, partial(group_of, column=column))) - {EMPTY}
    if unscored := sorted(trained - scored):
        note(f"Warning: no evaluation row is of these groups, so no score says anything of them: {_listed(unscored)}.")
    if trained and (untrained := sorted(scored - trained - {EMPTY})):
        note(f"No training row is of these groups: {_listed(untrained)}.")


def _listed(groups: list[str]) -> str:
    return ", ".join(map(repr, groups[:MOST_GROUPS])) + (" and more" if groups[MOST_GROUPS:] else "")


def choosing_prompts(held_out: Rows, key: Key, group_by: str | None) -> frozenset[str]:
    """Every second prompt of each group. These choose the best checkpoint, and the others give the verdict."""
    keys = keys_of(held_out, key)
    groups = by_group(keys, groups_of(held_out, group_by, len(keys)))
    if not (choosing := frozenset(each for prompts in groups.values() for each in prompts[1::2])):
        raise ValueError(
            "Half of the evaluation prompts choose the best checkpoint or trial, and the others score it. There are "
            "too few for that. Hold out more rows, or turn `load_best_model_at_end` off."
        )
    return choosing


def halves(held_out: Rows, key: Key, choosing: frozenset[str]) -> list[Rows]:
    """The rows that have one of those prompts, and the others."""
    tests = (lambda each: own(each) in choosing), (lambda each: own(each) not in choosing)
    if not isinstance(held_out, Dataset):
        return [held_out.filter(lambda row, test=test: test(key(row))) for test in tests]
    keys = keys_of(held_out, key)
    return [keeping(held_out, keys, test) for test in tests]


@dataclass
class RecordsSplit(TrainerCallback):
    folder: RunFolder
    prompts: Mapping[str, frozenset[str]]  # The `held_out` ones, the `choosing` among them, and any others `barred`.

    def on_train_begin(self, args: TrainingArguments, *others: object, **kwargs: object) -> None:
        if args.should_save:
            with self.folder.writing() as place:
                (place / FILE).write_text(versioned({name: sorted(keys) for name, keys in self.prompts.items()}))


def recorded_split(run: Path) -> frozenset[str] | None:
    stored = read_versioned(run / FILE)
    return None if stored is None else frozenset(stored["held_out"])


def recorded_prompts(run: Path, kind: str) -> frozenset[str]:
    return frozenset((read_versioned(run / FILE) or {}).get(kind, ()))


def rules_of_run(run: Path) -> int | None:
    """None if nothing was trained there."""
    if (run / MODELS).is_file():
        return rules_in_file(run / MODELS)
    if saved := checkpoints(run):
        return rules_of_checkpoint(saved[0])
    return FIRST if any((run / name).is_file() for name in ("trainer_state.json", "training_args.bin")) else None


def run_of(student: Path) -> Path | None:
    """The run that saved it, which knows what it was trained on."""
    is_inside = student.name == "merged" or student.name.startswith("checkpoint-")
    folder = student.parent if is_inside else student
    return folder if student.is_dir() and rules_of_run(folder) is not None else None
