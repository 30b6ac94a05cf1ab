"""Remedies from the literature, written as parts of one's own. One that wins in the study belongs in the package."""

from dataclasses import replace

import torch
from torch import Tensor

from gkd_plus import LOGITS, GKDTrainer, Packed, Rollout, Row, Scores, count_targets

from .models import STOP_IDS
from .tasks import Task


def growing(trainer: GKDTrainer, progress: float) -> None:
    """Samples begin with one token, and reach their whole length half-way (arXiv 2602.15260)."""
    room = trainer.args.max_new_tokens
    trainer.generation_config.max_new_tokens = min(room, 1 + int(2 * progress * room))


def _forward_kl(log_q: Tensor, log_p: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _jsd(log_q: Tensor, log_p: Tensor) -> Tensor:
    log_mix = torch.logaddexp(log_q, log_p) - torch.tensor(2.0).log()
    return (_forward_kl(log_mix, log_p) + _forward_kl(log_mix, log_q)) / 2


def _by_entropy(log_q: Tensor, log_p: Tensor, threshold: float) -> Tensor:
    """Forward KL where the teacher is unsure, and reverse KL where it is sure (arXiv 2603.07079)."""
    is_unsure = -(log_p.exp() * log_p).sum(-1) > threshold
    return torch.where(is_unsure, _forward_kl(log_q, log_p), _forward_kl(log_p, log_q))


def switch_early(log_q: Tensor, log_p: Tensor) -> Tensor:
    return _by_entropy(log_q, log_p, 0.2)


def switch_late(log_q: Tensor, log_p: Tensor) -> Tensor:
    return _by_entropy(log_q, log_p, 0.8)


def _pooled(log_probs: Tensor) -> Tensor:
    """The stop tokens, which stand side by side, become one column (arXiv 2609.20511)."""
    start, end = min(STOP_IDS), max(STOP_IDS) + 1
    stops = log_probs[:, start:end].logsumexp(-1, keepdim=True)
    return torch.cat([log_probs[:, :start], stops, log_probs[:, end:]], -1)


def pooled_forward_kl(log_q: Tensor, log_p: Tensor) -> Tensor:
    return _forward_kl(_pooled(log_q), _pooled(log_p))


def pooled_jsd(log_q: Tensor, log_p: Tensor) -> Tensor:
    return _jsd(_pooled(log_q), _pooled(log_p))


class Checked:
    """A rollout that notes in a column whether each sample is right."""

    def __init__(self, inner: Rollout, task: Task, trainer: GKDTrainer) -> None:
        self.inner, self.task, self.tokenizer = inner, task, trainer.processing_class

    def rows(self, batches: list[list[Row]], step: int) -> list[list[Row]]:
        return [[self._checked(row) for row in rows] for rows in self.inner.rows(batches, step)]

    def _checked(self, row: Row) -> Row:
        answer = self.tokenizer.decode(row.last_answer, skip_special_tokens=True)
        return replace(row, columns={**row.columns, "is_right": self.task.is_right(row.columns["question"], answer)})


class Gated:
    """A term that fine-tunes on right samples, and distils on wrong ones (after KDRL, arXiv 2506.02208)."""

    reads = needs = frozenset({LOGITS})

    def __init__(self, distill_weight: float) -> None:
        self.distill_weight = distill_weight

    def count(self, rows: list[Row]) -> int:
        return count_targets(rows)

    def __call__(self, student: Scores, teacher: Scores, packed: Packed, count: float) -> tuple[Tensor, dict]:
        log_q, log_p = student.logits.log_softmax(), teacher.logits.log_softmax()
        is_right = packed.per_row([row.columns["is_right"] for row in packed.rows]).bool()
        cross_entropy = -log_q.gather(1, packed.labels[:, None])[:, 0]
        return torch.where(is_right, cross_entropy, self.distill_weight * _forward_kl(log_q, log_p)).sum() / count, {}
