"""A teacher that scores several micro-batches in one call. A sharded or offloaded one fetches its weights once."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from ...core.distributed import gathered, is_sharded
from ...data.batching.grouping import fewest_groups, group_by_length
from ...layouts.padding_free import surely_padding_free
from ...losses.targets import Projection
from ...types import FILLER, LOGITS, Row, Scores, Teacher
from ..cache.format import row_key
from ..local import LocalTeacher


class PrefetchingTeacher(Teacher):
    """Scores a step's rows in passes of at most `tokens()` each, and holds their states and its head meanwhile."""

    def __init__(self, inner: LocalTeacher, tokens: Callable[[], int]) -> None:
        self.inner, self.tokens = inner, tokens
        self._expected: list[Row] = []
        self._batches_left = 0
        self._states: dict[bytes, Tensor] = {}
        self._head: Projection | None = None  # With no states of its own. None unless the step was scored ahead.

    def expect(self, rows: Sequence[Row]) -> None:
        self._expected = [row for row in rows if row.supervised]

    def score_ahead(self, needs: frozenset[str], batches: int) -> None:
        self._states, self._head = {}, None
        if needs != {LOGITS} or not self.inner.has_plain_head():
            return
        if not surely_padding_free(self.inner.layout):
            return
        passes = max(1, *gathered([fewest_groups(self._expected, self.tokens(), padded=False)]))
        if passes < batches:
            self._batches_left = batches
            for rows in group_by_length(self._expected + [FILLER] * (passes - len(self._expected)), passes, False):
                self._keep_scores(rows, needs)

    def _keep_scores(self, rows: list[Row], needs: frozenset[str]) -> None:
        with self.inner.score(rows, needs) as scores:
            logits = scores.projection
            if self._head is None:  # A sharded teacher's own is let go at the end of this block.
                hold = torch.clone if is_sharded(self.inner.network) else torch.detach
                weight, bias = (None if x is None else hold(x) for x in (logits.weight, logits.bias))
                self._head = Projection(logits.hidden[:0], weight, bias, logits.squash)
        states = logits.hidden.split([len(row.supervised) for row in rows])
        self._states.update(zip(map(row_key, rows), states, strict=True))

    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> AbstractContextManager[Scores]:
        if self._head is None or not self.training:
            return self.inner.score(rows, needs)
        keys = [row_key(row) for row in rows if row.supervised]
        if not all(key in self._states for key in keys):  # A callback's own batch, say.
            return self.inner.score(rows, needs)
        logits = replace(self._head, hidden=torch.cat([self._head.hidden, *(self._states[key] for key in keys)]))
        self._batches_left -= 1
        if not self._batches_left:
            self._states, self._head = {}, None
        return nullcontext(Scores(logits))
