"""`gkd-plus inspect`: what a recipe would train on, without loading any weights."""

import os
import re
import sys
from collections import Counter, defaultdict
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset

from .._compat import use_one_gpu
from ..data.collator import RowCollator
from ..data.prepare import Rows, is_prepared, named_splits, tokenized, undecoded
from ..data.summary import STREAM_ROWS, summarized
from ..losses.functional import IGNORE
from ..setup.encoders import as_teacher_sees, encoder_of, row_aligner
from ..setup.metric_checks import check_rewards
from ..setup.plan import Plan
from ..setup.sft_data import sft_splits
from ..setup.teacher_plan import TeacherPlan
from ..teachers.routed import teacher_id
from ..terminal import printable, table
from ..types import Row
from . import two_tokenizations
from .arguments import get_peft_config
from .machine import Machine
from .memory import Work, as_one, estimate, measure
from .recipe import Recipe


def inspect(recipe: Recipe, rows: int, ranks: int) -> None:
    """Raises what training would raise."""
    use_one_gpu(recipe.args)  # How the run is launched is not known yet.
    training, held_out = recipe.datasets()
    plan = recipe.plan(training, held_out, quiet=True)
    print(printable(f"Student: {plan.student.name}"))
    for each in plan.teachers:
        served = f", at {each.server}" if each.server else ""
        print(printable(f"Teacher{f' `{each.id}`' if each.id else ''}: {each.name}{served}"))
        if aligner := row_aligner(plan, each):
            print(f"  {two_tokenizations.vocabularies(aligner)}")
    if not plan.teachers:
        print("Teacher: none")
    print(f"Compatible, over {plan.compatibility.vocab:,} tokens. Stop ids: {plan.compatibility.stop_ids}.")
    for message in plan.compatibility.notes:
        print(f"  {printable(message)}")
    recipe.check_metrics(plan, held_out)
    check_rewards(plan, training)
    splits = {name: _opening(dataset, name) for name, dataset in named_splits(training, held_out)}
    by_trl = recipe.job == "sft" and not plan.student.eyes
    if by_trl:
        splits = dict(named_splits(*sft_splits(plan, splits["train"], splits.get("eval"))))
    longest = 0
    for split, dataset in splits.items():
        if by_trl:
            print(f"\n{split} set: {len(dataset):,} {'packed ' * ('seq_lengths' in dataset.column_names)}rows.")
        else:
            dataset = _show_findings(plan, dataset, split)
        longest = max(longest, _show_rows(plan, dataset, rows if split == "train" else 0))
    _show_memory(recipe, plan, ranks, longest)


def _opening(dataset: Rows, split: str) -> Dataset:
    if isinstance(dataset, Dataset):
        return dataset
    print(f"\nThe {split} set is a stream. Only its first {STREAM_ROWS:,} rows are checked.")
    return Dataset.from_list(list(dataset.take(STREAM_ROWS)))


def _show_findings(plan: Plan, dataset: Dataset, split: str) -> Dataset:
    """Returns the tokenized rows that would be trained on."""
    encoder = encoder_of(plan, training=split == "train")
    prepared = dataset if is_prepared(dataset) else tokenized(dataset, encoder, split, plan.args.dataset_num_proc)
    summary = summarized(prepared, split)
    summary.refuse_if_empty(encoder.budget.prompt_room())
    if summary.dropped:
        prepared = prepared.filter(len, input_columns="input_ids")
    formats = Counter(
        name
        for part in prepared.select_columns("format").with_format("arrow").iter(10_000)
        for name in part["format"].to_pylist()
    )
    print(f"\n{split} set. Format: {', '.join(f'{name} ({count:,} rows)' for name, count in formats.most_common())}")
    print(printable("\n".join([summary.counts, *summary.findings.messages(split)])))
    return prepared


def _show_rows(plan: Plan, prepared: Dataset, rows: int) -> int:
    """Returns the most tokens in a row."""
    lengths: dict[str, list] = defaultdict(list)
    for part in prepared.with_format("arrow").iter(10_000):
        lengths["row"].append(pc.list_value_length(part["input_ids"]).to_numpy())
        if "prompt_ids" in part.column_names:
            lengths["prompt"].append(pc.list_value_length(part["prompt_ids"]).to_numpy())
        owners = pc.list_parent_indices(part["labels"]).to_numpy()[pc.list_flatten(part["labels"]).to_numpy() != IGNORE]
        lengths["supervised"].append(np.bincount(owners, minlength=len(part)))
        if eyes := plan.student.eyes:
            lengths["image"].append([ids.count(eyes.image_id) for ids in part["input_ids"].to_pylist()])
    joined = {f"{name} tokens": np.concatenate(parts) for name, parts in lengths.items()}
    if plan.student.eyes:
        collator = RowCollator(encoder_of(plan, training=True), plan.batches)
        joined["images"] = np.array([len(collator.rows([item])[0].images) for item in undecoded(prepared)])
        print(f"{joined['images'].sum():,} images in {(joined['images'] > 0).sum():,} rows.")
    points = {"min": 0, "50%": 50, "90%": 90, "99%": 99, "max": 100}
    print(table({label: {k: int(np.percentile(v, q)) for k, v in joined.items()} for label, q in points.items()}))
    for index in range(min(rows, len(prepared))):
        print(f"\nRow {index}, with supervised tokens inside [[ ]]:\n{_highlighted(plan, prepared[index])}")
        if plan.rewrites_rows:
            print(_teachers_view(plan, *_rows(plan, prepared.select([index]))))
    for teacher in plan.teachers:
        if aligner := row_aligner(plan, teacher):
            first = _rows(plan, prepared.take(min(len(prepared), two_tokenizations.MEASURED_ROWS)))
            own = [row for row in first if _teacher_of(plan, row) is teacher]
            print(f"\n{f'Teacher `{teacher.id}`: ' if teacher.id else ''}{two_tokenizations.signal(aligner, own)}")
    return int(joined["row tokens"].max())


def _rows(plan: Plan, prepared: Dataset) -> list[Row]:
    return RowCollator(encoder_of(plan, training=True), plan.batches).rows(list(prepared))


def _teacher_of(plan: Plan, row: Row) -> TeacherPlan:
    return plan.teachers[plan.teacher_ids.index(teacher_id(row.columns, plan.teacher_ids)) if plan.teacher_ids else 0]


def _teachers_view(plan: Plan, row: Row) -> str:
    if aligner := row_aligner(plan, _teacher_of(plan, row)):
        return two_tokenizations.side_by_side(aligner, row)
    teacher = _teacher_of(plan, row)
    return f"As the teacher sees it:\n{_highlighted(plan, vars(as_teacher_sees(plan, teacher)(row)))}"


def _highlighted(plan: Plan, row: dict[str, Any]) -> str:
    pairs = [(token, label != IGNORE) for token, label in zip(row["input_ids"], row["labels"], strict=False)]
    if plan.student.config.is_encoder_decoder:
        pairs = [(token, False) for token in row["input_ids"]] + [(y, True) for y in row["labels"] if y != IGNORE]
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    marked = "\x1b[32m[[{}]]\x1b[0m" if colour else "[[{}]]"
    runs = [(on, [token for token, _ in run]) for on, run in groupby(pairs, key=lambda pair: pair[1])]
    return "".join(
        (marked if on else "{}").format(_shortened(printable(plan.student.tokenizer.decode(ids)))) for on, ids in runs
    )


def _shortened(text: str) -> str:
    """An image has one token many times over."""
    return re.sub(r"(<[^<>\s]+>)\1{3,}", lambda run: f"{run[1]}(x{len(run[0]) // len(run[1])})", text)


def _show_memory(recipe: Recipe, plan: Plan, ranks: int, longest: int) -> None:
    args = plan.args
    student = measure(plan.student.config, plan.student_kwargs, get_peft_config(recipe.model))
    teachers = [measure(each.info.config, each.kwargs) for each in plan.teachers if each.info and each.is_loaded_here]
    if any(each.kind in ("base", "ema") for each in plan.teachers) and not student.adapted:
        teachers.append(student)
    length, window = longest, args.per_device_train_batch_size * args.gradient_accumulation_steps
    if plan.generation is not None:
        length = min(longest + plan.generation.max_new_tokens * plan.generates, encoder_of(plan, True).budget.length)
        window = min(window, plan.generation.generation_batch_size)
    tokens = args.per_device_train_batch_size * length
    sampled = window * length * plan.generates
    step_tokens = args.gradient_accumulation_steps * tokens
    keeps = plan.options.fixed_shape_decoding is not False
    work = Work(tokens, sampled, step_tokens, Machine.here().most_kept * keeps)
    layouts = estimate(student, as_one(teachers), ranks, work)
    print(f"\nEstimated GiB on each of {ranks} ranks (computed, not measured; `--ranks` changes the count):")
    print(table({part: {name: f"{row[part]:.1f}" for name, row in layouts.items()} for part in layouts["ddp"]}))
    print("Activations come on top of this. `micro_batch_tokens: auto` measures them, and fits them into what is left.")
