"""Between rows and the padded batches that collators make and that a trainer's subclass expects.

The step itself never uses this form. It is for the edges, where gkd_plus meets somebody else's code.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...losses.functional import IGNORE
from ...types import Collated, Row, Seq2SeqRow, Source
from .padding import pad, padded_with_mask

Tensors = Mapping[str, Any]  # A collator may return values of any type.

_HALVES = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")
BOOKKEEPING = ("labels", "prompts", "prompt_attention_mask", "own_sample", "filler", *_HALVES)  # Never for the model.
_USUAL = ("input_ids", "attention_mask", "decoder_input_ids", *BOOKKEEPING)
_PACKING = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def collated_batch(rows: Sequence[Row]) -> Collated | None:
    """The first row's `collated`, if these are all the rows of one collator's batch, in order."""
    first = rows[0].collated
    if first is None or first.rows != len(rows):
        return None
    in_place = (
        row.collated and row.collated.batch is first.batch and row.collated.index == i for i, row in enumerate(rows)
    )
    return first if all(in_place) else None


def is_sampled(rows: Sequence[Row]) -> bool:
    return any(row.source in ("student", "teacher") for row in rows)


@dataclass(frozen=True)
class CausalBatches:
    pad_id: int
    pad_to_multiple_of: int | None = None

    def row(self, input_ids: list[int], labels: list[int], prompt: list[int]) -> Row:
        return Row(input_ids, [IGNORE, *labels[1:]][: len(labels)], prompt)

    def padded(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Right-padded rows, and left-padded prompts to generate from."""
        prompts, mask = padded_with_mask([row.prompt for row in rows], self.pad_id, left=True)
        return self._padded_tokens(rows) | {"prompts": prompts, "prompt_attention_mask": mask}

    def _padded_tokens(self, rows: Sequence[Row]) -> dict[str, Any]:
        ids, mask = padded_with_mask([row.input_ids for row in rows], self.pad_id, multiple=self.pad_to_multiple_of)
        labels = pad([row.labels for row in rows], IGNORE, multiple=self.pad_to_multiple_of)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}

    def shown(self, rows: Sequence[Row]) -> dict[str, Any]:
        """What a trainer's hooks see. As in TRL, sampling replaces a batch's tokens and keeps its other keys."""
        collated = collated_batch(rows)
        if collated is not None and not is_sampled(rows):
            batch = dict(collated.batch)
        else:
            own = {key: collated.batch[key] for key in collated.own_keys if key not in _PACKING} if collated else {}
            batch = own | self.padded(rows) | {"own_sample": torch.tensor([row.source == "student" for row in rows])}
        if all(row.source == "filler" for row in rows):
            batch["filler"] = torch.ones(len(rows), dtype=torch.bool)
            if batch.get("labels") is not None:
                batch["labels"] = torch.full_like(batch["labels"], IGNORE)
        return batch

    def rows(self, batch: Tensors) -> list[Row]:
        """The rows of any collator's batch: padded on either side, or packed."""
        if "labels" not in batch:
            raise ValueError(f"The data collator returned {list(batch)}. It must also return `labels`.")
        places = _token_places(batch)
        ids, labels = (_taken(batch[key], places) for key in ("input_ids", "labels"))
        if "prompts" in batch:
            prompts = _taken(batch["prompts"], _real_places(batch["prompts"], batch.get("prompt_attention_mask")))
        else:
            starts = (next((i for i in range(1, len(y)) if y[i] != IGNORE), len(y)) for y in labels)
            prompts = [row[:start] for row, start in zip(ids, starts, strict=True)]
        return _with_own_keys([self.row(*parts) for parts in zip(ids, labels, prompts, strict=True)], batch, places)


class BatchesInHalves(CausalBatches):
    """Hooks can also read each row as a prompt and a completion, as in TRL's `DistillationTrainer`."""

    def shown(self, rows: Sequence[Row]) -> dict[str, Any]:
        multiple = self.pad_to_multiple_of
        prompts = padded_with_mask([row.prompt for row in rows], self.pad_id, left=True, multiple=multiple)
        answers = padded_with_mask([row.input_ids[len(row.prompt) :] for row in rows], self.pad_id, multiple=multiple)
        return super().shown(rows) | dict(zip(_HALVES, (*prompts, *answers), strict=True))


class Seq2SeqBatches(CausalBatches):
    def row(self, input_ids: list[int], labels: list[int], prompt: list[int]) -> Row:
        return Seq2SeqRow(input_ids, labels, input_ids)

    def padded(self, rows: Sequence[Row]) -> dict[str, Any]:
        return self._padded_tokens(rows)

    def rows(self, batch: Tensors) -> list[Row]:
        sources = _taken(batch["input_ids"], _real_places(batch["input_ids"], batch.get("attention_mask")))
        targets = batch["labels"].tolist() if batch.get("labels") is not None else [[] for _ in sources]
        width = len(targets[0])
        for target in targets:
            while target and target[-1] == IGNORE:
                target.pop()
        places = [list(range(i * width, i * width + len(target))) for i, target in enumerate(targets)]
        return _with_own_keys([self.row(x, y, x) for x, y in zip(sources, targets, strict=True)], batch, places)


def _real_places(values: Tensor, mask: Tensor | None) -> list[list[int]]:
    """For each row, the indices of its real tokens in the flattened batch."""
    everywhere = torch.arange(values.numel()).view(values.shape)
    if mask is None:
        return everywhere.tolist()
    return [row[real].tolist() for row, real in zip(everywhere, mask.cpu().bool(), strict=True)]


def _token_places(batch: Tensors) -> list[list[int]]:
    mask = batch.get("attention_mask")
    if mask is not None or "position_ids" not in batch:
        return _real_places(batch["input_ids"], mask)
    # A packed batch, in which a row starts wherever the positions start again.
    starts = batch["position_ids"].cpu().expand_as(batch["input_ids"]) == 0
    starts[:, 0] = True
    edges = [*starts.flatten().nonzero()[:, 0].tolist(), starts.numel()]
    return [list(range(start, end)) for start, end in pairwise(edges)]


def _taken(values: Tensor, places: list[list[int]]) -> list[list[Any]]:
    flat = values.flatten().tolist()
    return [[flat[place] for place in row] for row in places]


def _with_own_keys(rows: list[Row], batch: Tensors, places: list[list[int]]) -> list[Row]:
    """A key shaped like the labels becomes a per-token field, and one with a value for each row becomes a column."""
    own_keys = tuple(key for key in batch if key not in _USUAL)
    values = {key: batch[key] for key in own_keys if key not in _PACKING}
    shape = getattr(batch.get("labels"), "shape", None)
    per_token = {key: _taken(x, places) for key, x in values.items() if isinstance(x, Tensor) and x.shape == shape}
    columns = {key: x for key, x in values.items() if key not in per_token and _length(x) == len(rows)}
    own_samples = batch["own_sample"].tolist() if "own_sample" in batch else [False] * len(rows)
    sources: list[Source] = ["student" if own else "filler" if "filler" in batch else "dataset" for own in own_samples]
    return [
        replace(
            row,
            source=sources[i],
            columns={key: x[i] for key, x in columns.items()},
            per_token={key: x[i] for key, x in per_token.items()},
            collated=Collated(batch, own_keys, len(rows), i, places[i]),
        )
        for i, row in enumerate(rows)
    ]


def _length(value: object) -> int | None:
    return len(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) else None  # type: ignore[arg-type]
