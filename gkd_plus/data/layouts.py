"""How rows lie in a batch, for causal and for encoder-decoder models.

Student and teacher get the same inputs and are indexed by the same targets, so their lengths cannot disagree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..losses.functional import IGNORE
from .flat import flatten

Batch = dict[str, Any]
# Keys of a batch that are not for the model. `filler` marks a rank's stand-in for rows that it did not get.
BOOKKEEPING = ("labels", "prompts", "prompt_attention_mask", "own_sample", "filler")


class Row(NamedTuple):
    input_ids: list[int]
    labels: list[int]
    prompt: list[int] | None = None
    own_sample: bool = False  # The student wrote it, so cross-entropy does not apply.


def pad(rows: Sequence[Sequence[int]], value: int, left: bool = False, multiple: int | None = None) -> Tensor:
    width = max(1, *map(len, rows))
    width += -width % (multiple or 1)
    padding = [[value] * (width - len(row)) for row in rows]
    padded = [[*fill, *row] if left else [*row, *fill] for row, fill in zip(rows, padding, strict=True)]
    return torch.tensor(padded, dtype=torch.long)


def padded_with_mask(rows: Sequence[Sequence[int]], value: int, **options: Any) -> tuple[Tensor, Tensor]:
    return pad(rows, value, **options), pad([[1] * len(row) for row in rows], 0, **options)


def _unpadded(values: Tensor, mask: Tensor | None) -> list[list[int]]:
    if mask is None:
        return values.tolist()
    return [row[keep].tolist() for row, keep in zip(values.cpu(), mask.cpu().bool(), strict=True)]


@dataclass
class CausalLayout:
    """Right-padded for scoring, so that a row's positions do not depend on its neighbours."""

    pad_id: int
    pad_to_multiple_of: int | None = None
    padding_free: bool = False
    row_index: bool = False  # See `flat`.

    def batch(self, rows: Sequence[Row]) -> Batch:
        ids, mask = padded_with_mask([row.input_ids for row in rows], self.pad_id, multiple=self.pad_to_multiple_of)
        labels = pad([row.labels for row in rows], IGNORE, multiple=self.pad_to_multiple_of)
        batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        if prompts := [row.prompt for row in rows if row.prompt is not None]:
            batch["prompts"], batch["prompt_attention_mask"] = padded_with_mask(prompts, self.pad_id, left=True)
        return batch

    def rows(self, batch: Batch) -> list[Row]:
        """The rows of any collator's batch: padded on either side, or packed."""
        if "labels" not in batch:
            raise ValueError(f"The data collator returned {list(batch)}. It must also return `labels`.")
        mask = batch.get("attention_mask")
        ids, labels = (_unpadded(batch[key], mask) for key in ("input_ids", "labels"))
        if mask is None and "position_ids" in batch:
            cuts = [[*(row == 0).nonzero()[:, 0].tolist(), len(row)] for row in batch["position_ids"]]
            ids, labels = (
                [row[a:b] for row, at in zip(values, cuts, strict=True) for a, b in pairwise(at)]
                for values in (ids, labels)
            )
        if "prompts" in batch:
            prompts = _unpadded(batch["prompts"], batch.get("prompt_attention_mask"))
        else:
            starts = (next((i for i in range(1, len(y)) if y[i] != IGNORE), len(y)) for y in labels)
            prompts = [row[:start] for row, start in zip(ids, starts, strict=True)]
        return [Row(x, [IGNORE, *y[1:]], prompt) for x, y, prompt in zip(ids, labels, prompts, strict=True)]

    def completed(self, prompt: list[int], completion: list[int]) -> Row:
        return Row(prompt + completion, [IGNORE] * len(prompt) + completion, prompt)

    def is_plain(self, batch: Batch) -> bool:
        """Whether `rows` captures all of the batch. One that is packed or has images goes to the models as it is."""
        return not any("position_ids" in key or "pixel" in key or "input_features" in key for key in batch)

    def targets(self, batch: Batch) -> Tensor:
        """`[rows, length]`: the token that each position predicts, or -100."""
        return torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE)

    def model_inputs(self, batch: Batch, as_given: bool = False) -> tuple[Batch, Tensor]:
        """The models' keyword arguments, and the targets laid out like their hidden states.

        `batch` must come from `self.batch`, unless `as_given` asks for outputs that line up with its own padding.
        """
        targets = self.targets(batch)
        if not self.is_plain(batch):
            return {key: value for key, value in batch.items() if key not in BOOKKEEPING}, targets
        if as_given:
            return {key: batch[key] for key in ("input_ids", "attention_mask") if key in batch}, targets
        if not self.padding_free:
            # No real token attends to padding on its right, and with no mask attention takes its causal fast path.
            return {"input_ids": batch["input_ids"]}, targets
        return flatten(batch["input_ids"], batch["attention_mask"].bool(), targets, self.row_index)


@dataclass
class Seq2SeqLayout(CausalLayout):
    """`input_ids` is the source and `labels` the target."""

    decoder_inputs: Any = None  # The student's function from labels to the decoder's inputs.

    def batch(self, rows: Sequence[Row]) -> Batch:
        return super().batch([row._replace(prompt=None) for row in rows])

    def rows(self, batch: Batch) -> list[Row]:
        sources = _unpadded(batch["input_ids"], batch.get("attention_mask"))
        targets = batch["labels"].tolist() if batch.get("labels") is not None else [[] for _ in sources]
        for target in targets:
            while target and target[-1] == IGNORE:
                target.pop()
        return [Row(source, target, source) for source, target in zip(sources, targets, strict=True)]

    def completed(self, prompt: list[int], completion: list[int]) -> Row:
        return Row(prompt, completion, prompt)

    def is_plain(self, batch: Batch) -> bool:
        return True

    def targets(self, batch: Batch) -> Tensor:
        return batch["labels"]  # Never the decoder's inputs: T5 starts them with its pad token.

    def model_inputs(self, batch: Batch, as_given: bool = False) -> tuple[Batch, Tensor]:
        shifted = self.decoder_inputs(labels=batch["labels"])
        inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
        return inputs | {"decoder_input_ids": shifted}, batch["labels"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"decoder_inputs": None}  # Data loader workers need no copy of the model.
