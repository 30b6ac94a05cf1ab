"""What a classifier's head is for. Each task reads a row's label, gives its loss, and turns logits into an answer."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Encoding
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import ModelOutput

from ..data.messages import RowError, as_text
from ..data.texts import Cells, as_list, as_number
from ..losses.functional import IGNORE
from ..metrics.text import token_f1
from ..models.loading.kinds import head_of

Answer = Any  # A label's name, a list of names, a number or a text. A row's `label` holds one as JSON.
_LONGEST_SPAN = 30  # In tokens.


@dataclass(frozen=True)
class OneLabel:
    """The other tasks change what they must."""

    config: PreTrainedConfig
    metric: ClassVar[str] = "accuracy"
    by_token: ClassVar[bool] = False  # If so, all models need the same tokens.

    @property
    def labels(self) -> list[str]:
        return [str(name) for _, name in sorted(self.config.id2label.items())]

    def place(self, label: object) -> int:
        """Of a label's name, in any letter case, or else of its number."""
        text, names = as_text(label, "label").strip().casefold(), [name.casefold() for name in self.labels]
        if text in names:
            return names.index(text)
        if re.fullmatch(r"\d+(\.0)?", text) and float(text) < len(names):
            return int(float(text))
        raise RowError(f"its label {label!r} is none of the teacher's, {self.labels}. Give a name, or a number from 0.")

    def read(self, label: Any, row: Cells) -> Answer:
        """From a row's cell. Public test sets mark a row that has no label with -1."""
        return None if str(label) in ("-1", "-1.0") and "-1" not in self.labels else self.labels[self.place(label)]

    def logits(self, outputs: ModelOutput, mask: Tensor) -> Tensor:
        return outputs.logits

    def loss(self, logits: Tensor, label: Answer, row: Cells, tokens: Encoding) -> Tensor:
        """Of one row."""
        return -logits.log_softmax(-1)[self.place(label)]

    def answer(self, logits: Tensor, row: Cells, tokens: Encoding) -> Answer:
        return self.labels[int(logits.argmax())]

    def compare(self, answers: Sequence[Answer], wanted: Sequence[Answer]) -> list[float]:
        """For each row, from 0 to 1."""
        return [float(ours.casefold() == theirs.casefold()) for ours, theirs in zip(answers, wanted, strict=True)]

    def shown(self, answer: Answer, row: Cells) -> str:
        return (
            f"{answer:.3f}" if isinstance(answer, float) else ", ".join(answer) if isinstance(answer, list) else answer
        )


def _f1(ours: set, theirs: set) -> float:
    return 2 * len(ours & theirs) / (len(ours) + len(theirs)) if ours or theirs else 1.0


class ManyLabels(OneLabel):
    metric = "label_f1"

    def read(self, label: Any, row: Cells) -> Answer:
        given = as_list(label)
        if len(given) == 1 and isinstance(given[0], str) and given[0] not in self.labels:
            given = [name for name in re.split("[,;|]", given[0]) if name.strip()]
        if len(given) == len(self.labels) and all(str(each).strip() in ("0", "1", "0.0", "1.0") for each in given):
            given = [place for place, each in enumerate(given) if float(each)]
        return sorted({self.labels[self.place(each)] for each in given})

    def loss(self, logits: Tensor, label: Answer, row: Cells, tokens: Encoding) -> Tensor:
        places = set(map(self.place, label))
        return F.binary_cross_entropy_with_logits(logits, logits.new_tensor([i in places for i in range(len(logits))]))

    def answer(self, logits: Tensor, row: Cells, tokens: Encoding) -> Answer:
        return sorted(name for name, logit in zip(self.labels, logits.tolist(), strict=True) if logit > 0)

    def compare(self, answers: Sequence[Answer], wanted: Sequence[Answer]) -> list[float]:
        return [
            _f1(*({name.casefold() for name in side} for side in pair)) for pair in zip(answers, wanted, strict=True)
        ]


class Score(OneLabel):
    """A regression, or else a reranker, whose logit says whether a passage is relevant."""

    metric = "concordance"

    def read(self, label: Any, row: Cells) -> Answer:
        if self.config.problem_type != "regression" and not 0 <= as_number(label) <= 1:
            raise RowError(
                f"its label is {label}, and a reranker's are from 0 to 1. For a teacher that predicts such scores, set "
                "`teacher_model_init_kwargs: {problem_type: regression}`."
            )
        return as_number(label)

    def loss(self, logits: Tensor, label: Answer, row: Cells, tokens: Encoding) -> Tensor:
        loss = F.mse_loss if self.config.problem_type == "regression" else F.binary_cross_entropy_with_logits
        return loss(logits, logits.new_tensor([label]))

    def answer(self, logits: Tensor, row: Cells, tokens: Encoding) -> Answer:
        return float(logits)

    def compare(self, answers: Sequence[Answer], wanted: Sequence[Answer]) -> list[float]:
        """The share of the rows with another wanted score that it puts on the right side. A tie counts half."""
        ours, theirs = np.array(answers), np.array(wanted)
        signs = (np.sign((ours - a) * (theirs - b))[theirs != b] for a, b in zip(ours, theirs, strict=True))
        return [float(each.mean() + 1) / 2 if len(each) else 0.5 for each in signs]


class TokenLabels(OneLabel):
    """Each word has a tag, which its first token gives."""

    metric, by_token = "tag_f1", True

    def _words(self, row: Cells) -> list[re.Match[str]]:
        return list(re.finditer(r"\w+|\S" if row["label"] is None else r"\S+", row["text"]))

    def _firsts(self, row: Cells, tokens: Encoding) -> list[int | None]:
        """None for a word that is not read."""
        return [tokens.char_to_token(word.start()) for word in self._words(row)]

    def read(self, label: Any, row: Cells) -> Answer:
        tags, words = as_list(label), row["text"].split()
        tags = tags[0].split() if len(tags) == 1 and isinstance(tags[0], str) else tags
        if len(tags) != len(words):
            raise RowError(f"it has {len(words)} words and {len(tags)} tags. Give one tag for each word.")
        return [self.labels[self.place(tag)] for tag in tags]

    def loss(self, logits: Tensor, label: Answer, row: Cells, tokens: Encoding) -> Tensor:
        wanted = dict(zip(self._firsts(row, tokens), map(self.place, label), strict=True))
        targets = torch.tensor([wanted.get(place, IGNORE) for place in range(len(logits))], device=logits.device)
        return F.cross_entropy(logits, targets, reduction="sum") / max(1, len(wanted.keys() - {None}))

    def answer(self, logits: Tensor, row: Cells, tokens: Encoding) -> Answer:
        best = logits.argmax(-1).tolist()
        return ["O" if first is None else self.labels[best[first]] for first in self._firsts(row, tokens)]

    def compare(self, answers: Sequence[Answer], wanted: Sequence[Answer]) -> list[float]:
        sides = (
            [{(i, x.upper()) for i, x in enumerate(tags) if x != "O"} for tags in side] for side in (answers, wanted)
        )
        return list(map(_f1, *sides))

    def shown(self, answer: Answer, row: Cells) -> str:
        return " ".join(f"{word[0]}/{tag}" for word, tag in zip(self._words(row), answer, strict=True) if tag != "O")


class Span(OneLabel):
    """The `text` is a question, and its answer is a part of the `text_pair`. A label also says where that starts."""

    metric, by_token = "token_f1", True

    def read(self, label: Any, row: Cells) -> Answer:
        given = json.loads(label) if isinstance(label, str) and label.lstrip().startswith('{"') else label
        given = given if isinstance(given, dict) else {"text": given}  # As in SQuAD.
        texts, starts = as_list(given.get("text")), as_list(given.get("answer_start"))
        text = as_text(texts[0], "answer") if texts else ""
        start = row["text_pair"].find(text, int(starts[0]) if starts else 0)
        if start < 0:
            raise RowError(f"its answer {text[:60]!r} is not a part of its context. Copy it from there.")
        return {"text": text, "start": start}

    def logits(self, outputs: ModelOutput, mask: Tensor) -> Tensor:
        """`[rows, 2, tokens]`."""
        return torch.stack([outputs.start_logits, outputs.end_logits], 1).masked_fill(mask[:, None] == 0, -torch.inf)

    def loss(self, logits: Tensor, label: Answer, row: Cells, tokens: Encoding) -> Tensor:
        """The first token stands for an answer that is not in what was read."""
        ends = [tokens.char_to_token(label["start"] + offset, 1) for offset in (0, max(0, len(label["text"]) - 1))]
        ends = ends if label["text"] and None not in ends else [0, 0]
        return F.cross_entropy(logits, torch.tensor(ends, device=logits.device))

    def answer(self, logits: Tensor, row: Cells, tokens: Encoding) -> Answer:
        inside = torch.tensor([part == 1 for part in tokens.sequence_ids])
        allowed = (inside[:, None] & inside).triu().tril(_LONGEST_SPAN - 1)
        scores = (logits[0][:, None] + logits[1]).masked_fill(~allowed, -torch.inf)
        first, last = divmod(int(scores.argmax()), len(inside))
        return {"text": row["text_pair"][tokens.offsets[first][0] : tokens.offsets[last][1]]}

    def compare(self, answers: Sequence[Answer], wanted: Sequence[Answer]) -> list[float]:
        return [token_f1(ours["text"], theirs["text"]) for ours, theirs in zip(answers, wanted, strict=True)]

    def shown(self, answer: Answer, row: Cells) -> str:
        return str(answer["text"])


def task_of(config: PreTrainedConfig) -> type[OneLabel]:
    head = head_of(config)
    if head is None or (config.problem_type == "regression" and config.num_labels > 1):
        raise ValueError(
            f"The teacher is a {(config.architectures or [config.model_type])[0]}, whose head gives no labels, span "
            "or single score. Name a fine-tuned classifier, or use `gkd-plus embedding` or `AdaptorTrainer`."
        )
    if head != "SequenceClassification":
        return TokenLabels if head == "TokenClassification" else Span
    if config.problem_type == "multi_label_classification":
        return ManyLabels
    return Score if config.num_labels == 1 else OneLabel
