"""A teacher of whose whole distribution only a part is used."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from ..losses.single_pass import log_prob_blocks
from ..losses.targets import Projection
from ..losses.top_k import TopK
from ..types import Row, Scores, Stats, Teacher, to_device
from .wrapper import WrappingTeacher


def top_k_stats(targets: TopK) -> Stats:
    return {"teacher_top_k_mass": (targets.log_probs.exp().sum(), len(targets.ids))}


class NarrowedTeacher(WrappingTeacher):
    """Gives its `k` likeliest tokens as a server would, or with a `k` of 0 each target alone.

    Evaluation does not score tokens as they were sampled, so there a `k` of 0 leaves the distribution whole.
    """

    def __init__(self, inner: Teacher, k: int, tail: bool, vocab: int) -> None:
        super().__init__(inner, inner.provides)
        self.k, self.tail, self.vocab = k, tail, vocab

    @contextmanager
    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> Iterator[Scores]:
        with self.inner.score(rows, needs) as scores:
            if isinstance(scores.logits, Projection) and (self.k or torch.is_grad_enabled()):
                top = self._narrowed(scores.logits, rows)
                scores = replace(scores, logits=top, stats={**scores.stats, **(top_k_stats(top) if self.k else {})})
            yield scores

    def _narrowed(self, logits: Projection, rows: Sequence[Row]) -> TopK:
        device, vocab = logits.hidden.device, min(self.vocab, logits.vocab)
        if self.k:
            ids = torch.empty(len(logits.hidden), min(self.k, vocab), dtype=torch.long, device=device)
        else:
            ids = to_device([row.labels[i] for row in rows for i in row.supervised], device, torch.long)[:, None]
        log_probs, log_tail = torch.empty(ids.shape, device=device), torch.empty(len(ids), 1, device=device)
        for block, whole in log_prob_blocks(logits, vocab):
            if self.k:
                ids[block] = whole.topk(ids.shape[1]).indices
            log_probs[block] = whole.gather(1, ids[block])
            log_tail[block] = whole.scatter_(1, ids[block], -torch.inf).logsumexp(-1, keepdim=True)
        return TopK(ids, log_probs, vocab, self.tail, log_tail)
