"""A teacher of whose whole distribution only a part is used."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from ...config.plan import Plan
from ...config.specs import Loaded
from ...losses.single_pass import log_prob_blocks
from ...losses.targets import Targets
from ...losses.top_k import TopK
from ...types import Row, Scores, Stats, Teacher, count_targets, to_device
from ..spec import TeacherSpec


def top_k_stats(targets: TopK) -> Stats:
    return {"teacher_top_k_mass": (targets.log_probs.exp().sum(), len(targets.ids))}


class NarrowedTeacher(Teacher):
    """Gives its `k` likeliest tokens as a server would, or with a `k` of 0 each target alone.

    Evaluation does not score tokens as they were sampled, so there a `k` of 0 leaves the distribution whole.
    """

    def __init__(self, inner: Teacher, k: int, tail: bool, vocab: int, device: torch.device) -> None:
        self.inner, self.k, self.tail, self.vocab, self.device = inner, k, tail, vocab, device

    @contextmanager
    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> Iterator[Scores]:
        with self.inner.score(rows, needs) as scores:
            if scores.logits is not None and scores.logits.is_whole and (self.k or self.training):
                top = self._narrowed(scores.logits, rows)
                scores = replace(scores, logits=top, stats={**scores.stats, **(top_k_stats(top) if self.k else {})})
            yield scores

    def _narrowed(self, logits: Targets, rows: Sequence[Row]) -> TopK:
        device, count, vocab = self.device, count_targets(rows), min(self.vocab, logits.vocab)
        if self.k:
            ids = torch.empty(count, min(self.k, vocab), dtype=torch.long, device=device)
        else:
            ids = to_device([row.labels[i] for row in rows for i in row.supervised], device, torch.long)[:, None]
        log_probs, log_tail = torch.empty(ids.shape, device=device), torch.empty(len(ids), 1, device=device)
        for block, whole in log_prob_blocks(logits, vocab, count, device):
            if self.k:
                ids[block] = whole.topk(ids.shape[1]).indices
            log_probs[block] = whole.gather(1, ids[block])
            log_tail[block] = whole.scatter_(1, ids[block], -torch.inf).logsumexp(-1, keepdim=True)
        return TopK(ids, log_probs, vocab, self.tail, log_tail)


class Narrowed(TeacherSpec):
    PART = NarrowedTeacher
    TITLE = "`distillation_mode`"
    REFUSALS = {
        "With `topk_logits` or `sampled_token` the rest of the teacher's distribution is not known, so it cannot be "
        "softened. Set `distill_temperature`, or DistillationConfig's `temperature`, to 1.": lambda spec, plan: (
            plan.args.distill_temperature != 1
        ),
        "`align_tokenizers` needs the whole vocabulary. Use `full_logits`.": lambda spec, plan: any(
            entry.align_tokenizers for entry in plan.entries
        ),
        "`loss_top_k: 0` asks for the whole vocabulary. Raise it, or use `full_logits`.": lambda spec, plan: (
            plan.args.loss_top_k == 0
        ),
    }

    def build(self, plan: Plan, loaded: Loaded) -> Teacher:
        inner, args = self.inner[0].build(plan, loaded), plan.args
        return NarrowedTeacher(inner, args.teachers_k, args.loss_add_tail, plan.compatibility.vocab, args.device)
