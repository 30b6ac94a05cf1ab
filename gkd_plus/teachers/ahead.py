"""A sharded or offloaded teacher whose weights are fetched once for several micro-batches."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from ..data.grouping import group_by_length
from ..distributed import gathered
from ..layouts.checked import CheckedLayout
from ..losses.targets import Projection
from ..types import FILLER, LOGITS, Row, Scores
from .cache_format import row_key
from .local import LocalTeacher
from .wrapper import WrappingTeacher


class AheadTeacher(WrappingTeacher):
    """Scores a step's rows in passes of about `tokens` each, and holds their states and its head meanwhile."""

    def __init__(self, inner: LocalTeacher, tokens: int) -> None:
        super().__init__(inner, inner.provides)
        self.local, self.tokens = inner, tokens
        self._expected: list[Row] = []
        self._batches_left = 0
        self._states: dict[bytes, Tensor] = {}
        self._head: Projection | None = None  # With no states of its own. None unless the step was scored ahead.

    def expect(self, rows: Sequence[Row]) -> None:
        self._expected = [row for row in rows if row.supervised]

    def score_ahead(self, needs: frozenset[str], batches: int) -> None:
        self._states, self._head = {}, None
        if needs != {LOGITS} or not self.local.has_plain_head():
            return
        if isinstance(layout := self.local.layout, CheckedLayout) and layout.chosen is layout.plain:
            return
        own = math.ceil(sum(len(row.input_ids) for row in self._expected) / self.tokens)
        passes = max(1, *gathered([own]))
        if passes < batches:
            self._batches_left = batches
            for rows in group_by_length(self._expected + [FILLER] * (passes - len(self._expected)), passes):
                self._keep_scores(rows, needs)

    def _keep_scores(self, rows: list[Row], needs: frozenset[str]) -> None:
        with self.inner.score(rows, needs) as scores:
            logits = scores.projection
            if self._head is None:  # The teacher's own is sharded again at the end of this block.
                weight, bias = (None if x is None else x.clone() for x in (logits.weight, logits.bias))
                self._head = Projection(logits.hidden[:0], weight, bias, logits.squash)
        states = logits.hidden.split([len(row.supervised) for row in rows])
        self._states.update(zip(map(row_key, rows), states, strict=True))

    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> AbstractContextManager[Scores]:
        if self._head is None or not torch.is_grad_enabled():
            return self.inner.score(rows, needs)
        keys = [row_key(row) for row in rows if row.supervised]
        if not all(key in self._states for key in keys):  # A callback's own batch, say.
            return self.inner.score(rows, needs)
        logits = replace(self._head, hidden=torch.cat([self._head.hidden, *(self._states[key] for key in keys)]))
        self._batches_left -= 1
        if not self._batches_left:
            self._states, self._head = {}, None
        return nullcontext(Scores(logits))
