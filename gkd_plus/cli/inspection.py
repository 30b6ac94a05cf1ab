"""`gkd-plus inspect`: what a recipe would train on, without loading any weights."""

import os
import sys
from collections import Counter
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset

from .._compat import use_one_gpu
from ..data.prepare import FEATURES, is_prepared, tokenized
from ..data.summary import STREAM_ROWS, summarized
from ..losses.functional import IGNORE
from ..setup.plan import Plan
from ..terminal import printable, table
from .arguments import get_peft_config
from .memory import Work, estimate, measure
from .recipe import Recipe


def inspect(recipe: Recipe, rows: int, ranks: int) -> None:
    """Raises what training would raise."""
    use_one_gpu(recipe.args)  # How the run is launched is not known yet.
    training, held_out = recipe.datasets()
    plan = recipe.plan(quiet=True)
    print(f"Student: {plan.student.name}\nTeacher: {plan.teacher.name if plan.teacher else 'none'}")
    print(f"Compatible, over {plan.compatibility.vocab:,} tokens. Stop ids: {plan.compatibility.stop_ids}.")
    for message in plan.compatibility.notes:
        print(f"  {printable(message)}")
    longest = 0
    for split, dataset in (("train", training), ("eval", held_out)):
        if dataset is not None:
            if not isinstance(dataset, Dataset):
                print(f"\nThe {split} set is a stream. Only its first {STREAM_ROWS:,} rows are checked.")
                dataset = Dataset.from_list(list(dataset.take(STREAM_ROWS)))
            longest = max(longest, _show_split(plan, dataset, split, rows if split == "train" else 0))
    _show_memory(recipe, plan, ranks, longest)


def _show_split(plan: Plan, dataset: Dataset, split: str, rows: int) -> int:
    encoder = plan.encoder(training=split == "train")
    prepared = dataset if is_prepared(dataset) else tokenized(dataset, encoder, split, plan.args.dataset_num_proc)
    summary = summarized(prepared, split)
    summary.refuse_if_empty(encoder.budget.prompt_room())
    prepared = prepared.select_columns(list(FEATURES))
    if summary.dropped:
        prepared = prepared.filter(len, input_columns="input_ids")
    formats: Counter[str] = Counter()
    lengths: dict[str, list] = {"row": [], "prompt": [], "supervised": []}
    for part in prepared.with_format("arrow").iter(10_000):
        formats.update(part["format"].to_pylist())
        lengths["row"].append(pc.list_value_length(part["input_ids"]).to_numpy())
        lengths["prompt"].append(pc.list_value_length(part["prompt_ids"]).to_numpy())
        owners = pc.list_parent_indices(part["labels"]).to_numpy()[pc.list_flatten(part["labels"]).to_numpy() != IGNORE]
        lengths["supervised"].append(np.bincount(owners, minlength=len(part)))
    print(f"\n{split} set. Format: {', '.join(f'{name} ({count:,} rows)' for name, count in formats.most_common())}")
    print(summary.counts)
    for message in summary.findings.messages(split):
        print(printable(message))
    joined = {f"{name} tokens": np.concatenate(parts) for name, parts in lengths.items()}
    points = {"min": 0, "50%": 50, "90%": 90, "99%": 99, "max": 100}
    print(table({label: {k: int(np.percentile(v, q)) for k, v in joined.items()} for label, q in points.items()}))
    for index in range(min(rows, len(prepared))):
        print(f"\nRow {index}, with supervised tokens inside [[ ]]:\n{_highlighted(plan, prepared[index])}")
    return int(joined["row tokens"].max())


def _highlighted(plan: Plan, row: dict[str, Any]) -> str:
    pairs = [(token, label != IGNORE) for token, label in zip(row["input_ids"], row["labels"], strict=False)]
    if plan.student.config.is_encoder_decoder:
        pairs = [(token, False) for token in row["input_ids"]] + [(y, True) for y in row["labels"] if y != IGNORE]
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    marked = "\x1b[32m[[{}]]\x1b[0m" if colour else "[[{}]]"
    runs = [(on, [token for token, _ in run]) for on, run in groupby(pairs, key=lambda pair: pair[1])]
    return "".join((marked if on else "{}").format(printable(plan.student.tokenizer.decode(ids))) for on, ids in runs)


def _show_memory(recipe: Recipe, plan: Plan, ranks: int, longest: int) -> None:
    args = plan.args
    student = measure(plan.student.config, plan.student_kwargs, get_peft_config(recipe.model))
    teacher = measure(plan.teacher.config, plan.teacher_kwargs) if plan.teacher and not args.teacher_cache_dir else None
    length = min(longest + args.max_new_tokens * plan.generates, plan.encoder(True).budget.length)
    window = min(args.per_device_train_batch_size * args.gradient_accumulation_steps, args.generation_batch_size)
    tokens = args.per_device_train_batch_size * length
    sampled = window * length * plan.generates
    work = Work(tokens, sampled, args.activation_checkpointing, args.gradient_accumulation_steps > 1)
    layouts = estimate(student, teacher, ranks, work)
    print(f"\nEstimated GiB on each of {ranks} ranks (computed, not measured; `--ranks` changes the count):")
    print(table({part: {name: f"{row[part]:.1f}" for name, row in layouts.items()} for part in layouts["ddp"]}))
