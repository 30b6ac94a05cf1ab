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

from ..config.encoders import encoder_of
from ..config.plan import Plan
from ..core._compat import use_one_gpu
from ..core.terminal import printable, table
from ..data.batching.collator import RowCollator
from ..data.prepare import Rows, is_prepared, named_splits, tokenized, undecoded
from ..data.summary import STREAM_ROWS, summarized
from ..evaluation.checks import check_rewards
from ..losses.functional import IGNORE
from ..teachers.local_spec import Local
from ..teachers.served import Served
from ..teachers.spec import Reader
from ..teachers.wrappers.aligned import Aligned
from ..trainers.sft_rows import sft_splits
from ..types import Row
from ..wiring.fast_paths import paths_in
from . import two_tokenizations
from .machine import Machine
from .measuring import check_further_rows
from .memory import Work, as_one, estimate, measure
from .recipes.arguments import get_peft_config
from .recipes.recipe import Recipe
from .recipes.stages import Stage
from .staged import checked_stages


def inspect_stages(stages: list[Stage], rows: int, ranks: int) -> None:
    barred = checked_stages(stages, before=use_one_gpu)
    for stage in (each for each in stages if each.trains and each.job not in ("embedding", "classifier")):
        print(f"\n{stage.title}")
        recipe = stage.outline()
        recipe.barred = barred
        if stage.answers is not None and stage.answers.exists():
            recipe.answers = stage.answers
        elif stage.answers is not None and (getattr(recipe.args, "lmbda", 0) < 1 or recipe.args.cold_start):
            print("Its options pass. Its rows can be shown once the teacher has answered them.")
            continue
        with stage.naming():
            inspect(recipe, rows, ranks)


def inspect(recipe: Recipe, rows: int, ranks: int) -> None:
    """Raises what training would raise."""
    use_one_gpu(recipe.args)  # How the run is launched is not known yet.
    training, held_out = recipe.datasets()
    plan = recipe.plan(training, held_out, quiet=True)
    print(printable(f"Student: {plan.student.name}"))
    for reader in (route.reader for route in plan.teacher.routes()):
        source = reader.source
        served = f", at {source.server}" if isinstance(source, Served) else ""
        print(printable(f"{source.opening or 'Teacher: '}{source.name}{served}"))
        if isinstance(reader, Aligned):
            print(f"  {two_tokenizations.vocabularies(reader.rows(plan))}")
    if not plan.has_teacher:
        print("Teacher: none")
    print(f"Compatible, over {plan.compatibility.vocab:,} tokens. Stop ids: {plan.compatibility.stop_ids}.")
    for message in plan.compatibility.notes:
        print(f"  {printable(message)}")
    recipe.check_metrics(plan, held_out)
    check_further_rows(recipe)
    check_rewards(plan, training)
    splits = {name: _opening(dataset, name) for name, dataset in named_splits(training, held_out)}
    by_trl = recipe.job == "sft" and not plan.student.image_inputs
    if by_trl:
        splits = dict(named_splits(*sft_splits(plan, splits["train"], splits.get("eval"))))
    longest = 0
    for split, dataset in splits.items():
        if by_trl:
            print(f"\n{split} set: {len(dataset):,} {'packed ' * ('seq_lengths' in dataset.column_names)}rows.")
        else:
            dataset = _show_findings(plan, dataset, split)
        longest = max(longest, _show_rows(plan, dataset, rows if split == "train" else 0))
    print(printable("\n".join(["", *paths_in(plan)])))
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
        if image_inputs := plan.student.image_inputs:
            lengths["image"].append([ids.count(image_inputs.image_id) for ids in part["input_ids"].to_pylist()])
    joined = {f"{name} tokens": np.concatenate(parts) for name, parts in lengths.items()}
    if plan.student.image_inputs:
        collator = RowCollator(encoder_of(plan, training=True), plan.batches)
        joined["images"] = np.array([len(collator.rows([item])[0].images) for item in undecoded(prepared)])
        print(f"{joined['images'].sum():,} images in {(joined['images'] > 0).sum():,} rows.")
    points = {"min": 0, "50%": 50, "90%": 90, "99%": 99, "max": 100}
    print(table({label: {k: int(np.percentile(v, q)) for k, v in joined.items()} for label, q in points.items()}))
    for index in range(min(rows, len(prepared))):
        print(f"\nRow {index}, with supervised tokens inside [[ ]]:\n{_highlighted(plan, prepared[index])}")
        for route in plan.teacher.routes():
            if route.reader is not route.reader.source and route.takes(row := _rows(plan, prepared.select([index]))[0]):
                print(_teachers_view(plan, route.reader, row))
    for route in plan.teacher.routes():
        if isinstance(route.reader, Aligned):
            first = _rows(plan, prepared.take(min(len(prepared), two_tokenizations.MEASURED_ROWS)))
            signal = two_tokenizations.signal(route.reader.rows(plan), list(filter(route.takes, first)))
            print(f"\n{route.reader.opening}{signal}")
    return int(joined["row tokens"].max())


def _rows(plan: Plan, prepared: Dataset) -> list[Row]:
    return RowCollator(encoder_of(plan, training=True), plan.batches).rows(list(prepared))


def _teachers_view(plan: Plan, reader: Reader, row: Row) -> str:
    if isinstance(reader, Aligned):
        return reader.opening + two_tokenizations.side_by_side(reader.rows(plan), row)
    return f"{reader.opening}As the teacher sees it:\n{_highlighted(plan, vars(reader.seen(plan)(row)))}"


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
    teachers = [
        measure(each.info.config, each.kwargs) for each in plan.sources if isinstance(each, Local) and each.info
    ]
    if any(each.kind in ("base", "ema") for each in plan.entries) and not student.adapted:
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
