"""What a file's rows show: their columns, their kind of answer and their lengths."""

import random
import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from datasets import Dataset

from ...config.encoders import encoder_of
from ...config.options import checked_columns
from ...config.plan import Plan
from ...data.findings import UNTEMPLATED
from ...data.formats import INSTRUCTION, SYSTEM_PROMPT, Example, read_example, unpack
from ...data.prepare import tokenized, undecoded
from ...data.sources import has_splits, load_source
from ...data.summary import STREAM_ROWS, Summary, summarized
from ...losses.functional import IGNORE
from ...metrics.json_fields import PREFIX, field_names
from ...metrics.labels import labels_of
from ...metrics.text import final_number
from .columns import group_column, guessed_columns, mostly_json


@dataclass(frozen=True)
class Data:
    """All but the `labels` are from a random sample of the rows."""

    rows: int
    has_test_split: bool
    columns: dict[str, str]
    prepared: Dataset  # Those of them that have a prompt.
    prompt_tokens: list[int]
    answer_tokens: list[int]  # Of the rows that have an answer.
    answers: list[str]
    labels: list[str]  # Empty unless the answers are a closed set.
    group_by: str | None
    summary: Summary
    translates: bool = False

    @property
    def all_answered(self) -> bool:
        return len(self.answers) == len(self.prompt_tokens)

    @property
    def metrics(self) -> tuple[list[str], str]:
        """And what they measure."""
        if self.translates:
            return ["chrf", "bleu"], "From sacrebleu."
        if self.labels:
            return ["label_match"], "Whether the label is right. Macro F1 comes with it."
        if _mostly_numbers(self.answers):
            return ["answer_match"], "Whether the final number is right."
        if mostly_json(self.answers):
            return ["json_match", "valid_json"], "Whether it is right, and whether it parses. Each field is scored too."
        whose = "the answer" if self.answers else "the teacher's answer"
        return ["token_f1"], f"Words in common with {whose}. `file.py:function` names a metric of your own."


def _mostly_numbers(answers: list[str]) -> bool:
    return sum(final_number(answer) is not None for answer in answers) > 0.9 * len(answers)


def look_at(plan: Plan, source: str, instruction: str | None, system_prompt: str | None) -> Data:
    """It sets the plan's `dataset_columns`."""
    whole = load_source(source, "train")
    if not isinstance(whole, Dataset):
        raise ValueError(f"{source} has no split `train`. Give one of its files instead.")
    some = whole.select(sorted(random.Random(0).sample(range(len(whole)), min(len(whole), STREAM_ROWS))))
    cells, given = list(map(unpack, undecoded(some))), checked_columns(plan.args.dataset_columns)
    columns = dict(given or guessed_columns(cells) or {})
    plan.args.dataset_columns = columns or None
    rows, summary = _tokenized(plan, some)
    if summary.findings.counts[UNTEMPLATED] == len(rows) and not columns:  # So that they get the chat template.
        columns = {"question": "prompt"} | ({"answer": "completion"} if all("completion" in x for x in cells) else {})

    examples = _examples(some, columns)
    labels = _labels(_answers(examples), is_named="answer" in columns and columns["answer"] != "completion")
    if labels:  # A rare one may be in none of the rows so far.
        labels = list(labels_of(_answers(_examples(whole, columns))).values())
    form = _form_of_an_answer(examples, labels, f"{instruction or ''} {system_prompt or ''}")
    fixed = {
        INSTRUCTION: " ".join(filter(None, [columns.get(INSTRUCTION), instruction, form])),
        SYSTEM_PROMPT: system_prompt,
    }
    columns |= {name: text for name, text in fixed.items() if text}
    if columns != (plan.args.dataset_columns or {}):
        plan.args.dataset_columns = columns
        rows, summary = _tokenized(plan, some)

    rows = rows.filter(len, input_columns="prompt_ids")
    answers = list(filter(None, ([label for label in each if label != IGNORE] for each in rows["labels"])))
    return Data(
        rows=len(whole),
        has_test_split=has_splits(source) and load_source(source, "test") is not None,
        columns=columns,
        prepared=rows,
        prompt_tokens=list(map(len, rows["prompt_ids"])),
        answer_tokens=list(map(len, answers)),
        answers=[plan.student.tokenizer.decode(answer, skip_special_tokens=True).strip() for answer in answers],
        labels=labels,
        group_by=group_column(cells, columns, bool(labels)),
        summary=summary,
        translates=any(hasattr(plan.student.tokenizer, name) for name in ("tgt_lang", "target_lang")),
    )


def _tokenized(plan: Plan, rows: Dataset) -> tuple[Dataset, Summary]:
    encoder = encoder_of(plan, training=False)
    rows = tokenized(rows, encoder, "train")
    summary = summarized(rows, "train")
    summary.refuse_if_empty(encoder.budget.prompt_room())
    return rows, summary


def _examples(rows: Dataset, columns: dict[str, str]) -> list[Example]:
    found = []
    for row in undecoded(rows):
        with suppress(ValueError):  # Encoding names such a row.
            found.append(read_example(row, columns))
    return list(filter(None, found))


def _answers(examples: list[Example]) -> list[str]:
    return [each.answer for each in examples if each.answer]


def _labels(answers: list[str], is_named: bool) -> list[str]:
    """Numbers that repeat may only be results, unless they stand in a column that `is_named` as the answer."""
    labels = list(labels_of(answers).values())
    return [] if _mostly_numbers(labels) and not (is_named and len(labels) <= 20) else labels


def _form_of_an_answer(examples: list[Example], labels: list[str], said_already: str) -> str | None:
    """A sentence that names the labels or the fields, unless the prompts do."""
    answers = _answers(examples)
    fields = [name.removeprefix(PREFIX) for name in field_names(answers)] if mostly_json(answers) else []
    prompts = [each.prompt or " ".join(x["content"] for x in (each.messages or [])[:-1]) for each in examples]
    names = [re.compile(rf"(?<!\w){re.escape(name)}(?!\w)", re.I) for name in labels or fields]
    named = [all(name.search(f"{said_already} {text}") for name in names) for text in prompts]
    if not (labels or fields) or np.mean(named) > 0.5:
        return None
    if labels:
        return f"Answer with one of these labels, and nothing else: {', '.join(labels)}."
    return f"Answer with only a JSON object that has these fields: {', '.join(fields)}."
