"""A batch whose next token takes the same operators, shapes and addresses as its last, and no read from the device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..models.fast.end_to_end import arguments_of
from .fixed_cache import Slot, fixed_cache
from .picking import Picker


@dataclass(frozen=True)
class Progress:
    """What some rows need beside their cache. It is the form in which they move into a batch of another size."""

    filled: Tensor  # `[rows, columns]`: where the cache holds a token, and not padding.
    tokens: Tensor  # `[rows]`: the latest, which are not in the cache yet.
    positions: Tensor  # `[rows]`: those of `tokens`.
    left: Tensor  # `[rows]`: how many more tokens each row may get. It is 0 once a row has stopped.
    seen: Tensor | None  # For the repetition penalty.

    def of(self, rows: Tensor) -> "Progress":
        """A copy of those rows."""
        seen = None if self.seen is None else self.seen[rows]
        return Progress(self.filled[rows], self.tokens[rows], self.positions[rows], self.left[rows], seen)


class FixedBatch:
    """Every tensor here is made once and then changed in place, and a step changes nothing else.

    A row that has stopped runs on, and so does a place that holds no row. What they write is -1.
    """

    logits: Tensor | None = None  # If it is given, each step leaves its logits here.

    def __init__(self, tensors: dict[Slot, Tensor], room: int, pick: Picker, stop_ids: set[int]) -> None:
        first = next(iter(tensors.values()))
        self.tensors, self.rows, self.room, self.pick = tensors, len(first), room, pick
        self.has_keys = any(slot.by_column for slot in tensors)
        self.filled = first.new_empty(self.rows, room, dtype=torch.bool)
        self.column = first.new_empty(1, dtype=torch.long)  # Where all rows' next keys go.
        self.cache = fixed_cache(tensors, room, self.column)
        self.tokens, self.positions, self.left = (self.column.new_empty(self.rows) for _ in range(3))
        self.written = self.column.new_empty(self.rows, self.room)
        self.seen = pick.marked([[0]] * self.rows)
        ids = torch.arange(pick.bias.shape[1])
        self.stops = torch.isin(ids, torch.tensor(sorted(stop_ids), dtype=torch.long)).to(self.column.device)

    def load(self, progress: Progress) -> None:
        rows, columns = progress.filled.shape
        self.filled.zero_()[:rows, :columns] = progress.filled
        self.column.fill_(columns)
        self.tokens.zero_()[:rows] = progress.tokens
        self.positions.zero_()[:rows] = progress.positions
        self.left.zero_()[:rows] = progress.left
        if self.seen is not None and progress.seen is not None:
            self.seen[:rows] = progress.seen

    def progress(self, columns: int) -> Progress:
        return Progress(self.filled[:, :columns], self.tokens, self.positions, self.left, self.seen)

    def step(self, model: PreTrainedModel) -> None:
        self.filled.index_fill_(1, self.column, True)
        inputs = {"input_ids": self.tokens[:, None], "attention_mask": self.filled if self.has_keys else None}
        inputs |= {"position_ids": self.positions[:, None]} if "position_ids" in arguments_of(model) else {}
        logits = model(**inputs, cache=self.cache, use_cache=True).logits[:, -1]
        if self.logits is not None:
            self.logits.copy_(logits)
        self.tokens.copy_(self.pick(logits, self.seen, last=self.tokens))
        self.written.index_copy_(1, self.column, self.tokens.masked_fill(self.left == 0, -1)[:, None])
        self.left.sub_(1).clamp_(min=0).masked_fill_(self.stops.index_select(0, self.tokens), 0)
        self.positions.add_(1)
        self.column.add_(1)

    def read(self, start: int, end: int) -> tuple[list[list[int]], list[int]]:
        """Each row's tokens from those columns, and how many more it may get. This waits for the device."""
        table = torch.cat([self.written[:, start:end], self.left[:, None]], 1).tolist()
        return [[token for token in row[:-1] if token >= 0] for row in table], [row[-1] for row in table]
