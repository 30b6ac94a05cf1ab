"""A batch whose next token takes the same operators, shapes and addresses as its last, and no read from the device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from ..models.fast.row_attention import attention_inputs
from .picking import Picker


@dataclass(frozen=True)
class Progress:
    """What some rows need beside their cache. It is the form in which they move into a batch of another size."""

    filled: Tensor  # `[rows, columns]`: where the cache holds a token, and not padding.
    tokens: Tensor  # `[rows]`: the latest, which are not in the cache yet.
    left: Tensor  # `[rows]`: how many more tokens each row may get. It is 0 once a row has stopped.
    seen: Tensor | None  # For the repetition penalty.

    def of(self, rows: Tensor) -> "Progress":
        """A copy of those rows."""
        seen = None if self.seen is None else self.seen[rows]
        return Progress(self.filled[rows], self.tokens[rows], self.left[rows], seen)


class FixedBatch:
    """Every tensor here is made once and then changed in place, and a step changes nothing else.

    A row that has stopped runs on, and so does a place that holds no row. What they write is -1.
    """

    logits: Tensor | None = None  # If it is given, each step leaves its logits here.

    def __init__(self, cache: list[Tensor], pick: Picker, stop_ids: set[int]) -> None:
        self.cache = cache  # Each layer's keys and then its values, as `[rows, heads, room, width]`.
        self.pick = pick
        self.rows, _, self.room, _ = cache[0].shape
        self.mask = cache[0].new_empty(self.rows, 1, 1, self.room)  # It is added to the attention scores.
        self.column = cache[0].new_empty(1, dtype=torch.long)  # Where all rows' next keys go.
        self.tokens, self.positions, self.left = (self.column.new_empty(self.rows) for _ in range(3))
        self.written = self.column.new_empty(self.rows, self.room)
        self.seen = pick.marked([[0]] * self.rows)
        ids = torch.arange(pick.bias.shape[1])
        self.stops = torch.isin(ids, torch.tensor(sorted(stop_ids), dtype=torch.long)).to(self.column.device)

    def load(self, progress: Progress) -> None:
        rows, columns = progress.filled.shape
        self.mask.fill_(-torch.inf)[:rows, 0, 0, :columns].masked_fill_(progress.filled, 0)
        self.column.fill_(columns)
        self.tokens.zero_()[:rows] = progress.tokens
        self.positions.zero_()[:rows] = progress.filled.sum(1)
        self.left.zero_()[:rows] = progress.left
        if self.seen is not None and progress.seen is not None:
            self.seen[:rows] = progress.seen

    def progress(self, columns: int) -> Progress:
        return Progress(self.mask[:, 0, 0, :columns] == 0, self.tokens, self.left, self.seen)

    def step(self, model: PreTrainedModel) -> None:
        self.mask.index_fill_(3, self.column, 0)
        inputs = {"input_ids": self.tokens[:, None], "position_ids": self.positions[:, None]}
        logits = model(**inputs, **attention_inputs(self), use_cache=False).logits[:, -1]
        if self.logits is not None:
            self.logits.copy_(logits)
        self.tokens.copy_(self.pick(logits, self.seen, last=self.tokens))
        self.written.index_copy_(1, self.column, self.tokens.masked_fill(self.left == 0, -1)[:, None])
        self.left.sub_(1).clamp_(min=0).masked_fill_(self.stops.index_select(0, self.tokens), 0)
        self.positions.add_(1)
        self.column.add_(1)

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        first = 2 * int(module.layer_idx)  # type: ignore[arg-type]
        keys, values = self.cache[first : first + 2]
        keys.index_copy_(2, self.column, key.to(keys.dtype))
        values.index_copy_(2, self.column, value.to(keys.dtype))
        # The heads that share keys stand in for query positions, so the keys are not repeated for each of them.
        grouped = query.to(keys.dtype).reshape(self.rows, keys.shape[1], -1, query.shape[-1])
        output = scaled_dot_product_attention(grouped, keys, values, self.mask, scale=options.get("scaling"))
        return output.reshape(self.rows, 1, -1, values.shape[-1])

    def read(self, start: int, end: int) -> tuple[list[list[int]], list[int]]:
        """Each row's tokens from those columns, and how many more it may get. This waits for the device."""
        table = torch.cat([self.written[:, start:end], self.left[:, None]], 1).tolist()
        return [[token for token in row[:-1] if token >= 0] for row in table], [row[-1] for row in table]
