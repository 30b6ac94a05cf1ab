"""A model with a head, its tokenizer and its task."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from datasets import Features, Value
from transformers import BatchEncoding, PreTrainedModel, PreTrainedTokenizerBase

from ..core.distributed import note
from ..data.encode.lengths import least, position_limit
from ..data.messages import RowError, as_text
from ..data.prepare import Rows
from ..data.texts import (
    Cells,
    Columns,
    as_list,
    column_for,
    filled_rows,
    first_cells,
    only_column,
    read_rows,
    take_text,
)
from ..models.fast.onednn import use_onednn
from ..models.loading.compatibility import ModelInfo, describe
from ..models.loading.kinds import head_of, label_names, label_order
from ..models.loading.weights import load_every_weight
from ..models.replica import inference
from .tasks import Answer, ManyLabels, OneLabel, Score, Span, task_of

COLUMNS = ["text", "text_pair", "label"]
TEXT = ("text", "sentence", "sentence1", "text1", "question1", "premise", "question", "query", "tokens")
PAIR = ("text_pair", "sentence2", "text2", "question2", "hypothesis", "context", "passage", "document")
LABEL = ("label", "labels", "score", "ner_tags", "tags")


@dataclass(frozen=True)
class Classifier:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    task: OneLabel
    limit: int | None  # The most tokens that it reads.

    def tokenized(self, rows: Sequence[Cells]) -> BatchEncoding:
        texts = [(row["text"], row["text_pair"]) if row["text_pair"] else row["text"] for row in rows]
        cut = {"truncation": self.limit is not None, "max_length": self.limit}
        return self.tokenizer(texts, padding=True, return_tensors="pt", **cut)

    def length(self, row: Cells) -> int:
        return len(self.tokenizer(row["text"], row["text_pair"], verbose=False)["input_ids"])

    def answers(self, rows: Sequence[Cells], batch_size: int) -> list[Answer]:
        order, found = sorted(range(len(rows)), key=lambda place: rows[place]["length"]), {}
        with inference(self.model):
            for places in (order[start : start + batch_size] for start in range(0, len(order), batch_size)):
                inputs = self.tokenized([rows[place] for place in places]).to(self.model.device)
                logits = self.task.logits(self.model(**inputs), inputs["attention_mask"]).float().cpu()
                for i, place in enumerate(places):
                    found[place] = self.task.answer(logits[i], rows[place], inputs.encodings and inputs.encodings[i])
        return [found[place] for place in range(len(rows))]


def load_classifiers(models: Sequence[tuple[str, dict[str, Any]]], max_length: int | None) -> list[Classifier]:
    """From names and what they are loaded with. The first is the teacher, whose task the others take."""
    infos = [describe(*each) for each in models]
    teacher, kind = infos[0].config, task_of(infos[0].config)
    auto, loaded = getattr(transformers, f"AutoModelFor{head_of(teacher)}"), []
    for info, (name, kwargs) in zip(infos, models, strict=True):
        _refuse_unless_it_suits(info, infos[0], kind)
        if info is infos[0]:
            loaded.append(load_every_weight(auto, name, **kwargs))
            continue
        own = {"problem_type": teacher.problem_type}
        if not (head_of(info.config) and label_names(info.config)):
            own |= {"id2label": teacher.id2label, "label2id": {name: i for i, name in teacher.id2label.items()}}
        loaded.append(auto.from_pretrained(name, **own | kwargs))
    for model in loaded:
        use_onednn(model)
    limits = [least(max_length, _most_tokens(model, info.tokenizer)) for model, info in zip(loaded, infos, strict=True)]
    limits = [least(*limits)] * len(limits) if kind.by_token else limits
    return [Classifier(x, info.tokenizer, kind(x.config), n) for x, info, n in zip(loaded, infos, limits, strict=True)]


def _refuse_unless_it_suits(model: ModelInfo, teacher: ModelInfo, kind: type[OneLabel]) -> None:
    if model.tokenizer is None or model.tokenizer.pad_token is None or (kind.by_token and not model.tokenizer.is_fast):
        raise ValueError(f"{model.name} needs a fast tokenizer with a `pad_token`. Save one into its folder.")
    if head_of(model.config):
        if task_of(model.config) is not kind or model.config.num_labels != teacher.config.num_labels:
            raise ValueError(
                f"The head of {model.name} is for another task than the teacher's, or other labels. Start from an "
                "encoder without a head, or from `gkd-plus shrink` of the teacher."
            )
        label_order(model.config, teacher.config)
    if kind.by_token and not have_same_tokens(model.tokenizer, teacher.tokenizer):
        raise ValueError(
            "This task is learnt token by token, and the two models have different tokenizers. Choose a student with "
            "the teacher's, such as `gkd-plus shrink` makes."
        )


def have_same_tokens(*tokenizers: PreTrainedTokenizerBase) -> bool:
    ours, theirs = ((each.get_vocab(), each("Él, X", "y")["input_ids"]) for each in tokenizers)
    return ours == theirs


def _most_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int | None:
    positions, own = position_limit(model.config), tokenizer.model_max_length
    pad_id = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    if positions and pad_id is not None:  # RoBERTa's positions begin after that.
        positions -= pad_id + 1
    return least(positions, own if own < 1e9 else None)


def task_for(teacher: str, kwargs: dict[str, Any] | None) -> OneLabel:
    config = describe(teacher, kwargs).config
    return task_of(config)(config)


def prepare_texts(dataset: Rows, split: str, columns: Columns, task: OneLabel) -> Rows:
    """Rows of a `text`, any `text_pair`, any `label` as JSON, and their `length` in characters."""
    if dataset is None or isinstance(dataset, dict):
        return dataset and {name: prepare_texts(each, name, columns, task) for name, each in dataset.items()}
    rows = filled_rows(dataset, split)
    first = first_cells(rows, columns)
    text = column_for(TEXT, first) or only_column(first)
    pair = column_for((*PAIR, "answer", "positive") if isinstance(task, Score) else PAIR, first)
    label = column_for((*LABEL, "answers", "answer") if isinstance(task, Span) else LABEL, first)
    kind = (rows.features or {}).get((columns or {}).get("label", label))
    names = getattr(getattr(kind, "feature", kind), "names", [])  # A data set may number the labels in its own order.
    names = names if {x.casefold() for x in names} <= {x.casefold() for x in task.labels} else []
    if split == "train" and text and pair:
        note(f"The models read `{text}` and `{pair}` as a pair of texts.")
    is_numbered = any(re.fullmatch(r"[\d.,\[\] ]+", str(cell)) for cell in first.get(label or "", ()))
    if split == "train" and is_numbered and not names and label_names(task.config)[1:]:
        note(f"Check that `{label}` numbers the labels as the teacher does: {dict(enumerate(task.labels[:20]))}.")
    features = Features(dict.fromkeys(COLUMNS, Value("string")) | {"length": Value("int32")})
    reader = partial(_row, task=task, chosen=(text, pair, label), names=dict(enumerate(names)))
    return read_rows(rows, split, columns, reader, features)


def _row(cells: Cells, task: OneLabel, chosen: tuple[Any, Any, Any], names: dict[int, str]) -> Cells:
    text, pair, label = chosen[0], cells.pop(chosen[1], None), cells.pop(chosen[2], None)
    if text == "tokens" and text in cells:
        cells[text] = " ".join(map(str, as_list(cells[text])))
    row: Cells = {"text": take_text(cells, [text] if text else TEXT)}
    if pair is None and isinstance(task, Span):
        raise RowError("it has no `context` for the teacher to find the answer in. Name one as `text_pair`.")
    row["text_pair"] = None if pair is None else as_text(pair, "text_pair")
    if names and label is not None:
        label = [names.get(each, each) for each in label] if isinstance(label, list) else names.get(label, label)
    has_label = label is not None and (label != [] or isinstance(task, ManyLabels))
    answer = task.read(label, row) if has_label else None
    length = len(row["text"]) + len(row["text_pair"] or "")
    return row | {"label": None if answer is None else json.dumps(answer), "length": length}


def label_loss(task: OneLabel, logits: torch.Tensor, rows: Sequence[Cells], inputs: BatchEncoding) -> torch.Tensor:
    """The mean over all rows, in which one that has no label counts as 0."""
    tokens = inputs.encodings or [None] * len(rows)
    losses = [
        task.loss(logits[i].float(), json.loads(row["label"]), row, tokens[i])
        for i, row in enumerate(rows)
        if row["label"]
    ]
    return torch.stack([logits[:0].sum().float(), *losses]).sum() / len(rows)
