"""Means over ranks and steps for the logs, and the guard against a non-finite loss.

Values stay on the device during a step. At its end, one reduction and one read serve both.
"""

import zlib

import torch
import torch.nn.functional as F
from accelerate.utils import reduce
from torch import Tensor

from ..types import Scores, Stats
from .distributed import gathered, on_all_ranks, rank, together, world_size

_ROOM = 256  # For sums and counts. The reduction has one size, so that ranks that disagree on names cannot hang.


class Tally:
    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device or torch.device("cpu")
        self._own: dict[str, tuple[Tensor | float, Tensor | float]] = {}  # This rank's, since the last reduction.
        self._not_finite: Tensor | float = 0.0
        self._broken_teacher: Tensor | float = 0.0
        self._failure: Exception | None = None  # The teacher's first on this rank.
        self._settled: dict[str, tuple[float, float]] | None = None  # All ranks', since the last flush.

    def add(self, name: str, total: Tensor | float, count: Tensor | float = 1) -> None:
        before = self._own.get(name, (0.0, 0.0))
        self._own[name] = before[0] + self._detached(total), before[1] + self._detached(count)

    def update(self, stats: Stats) -> None:
        for name, (total, count) in stats.items():
            self.add(name, total, count)

    def watch(self, loss: Tensor) -> None:
        self._not_finite = self._not_finite + self._detached(loss.isfinite().all().logical_not())

    def watch_teacher(self, scores: Scores) -> None:
        self.update(scores.stats)
        self._failure = self._failure or scores.failure
        if scores.logits is not None:
            self._broken_teacher = self._broken_teacher + self._detached(scores.logits.has_broken_states())

    def raise_any_failure(self) -> None:
        """Raise the teacher's failure on all ranks, if any of them has one. All ranks must call this."""
        failure, self._failure = self._failure, None
        with together():
            if failure is not None:
                raise failure

    def close_step(self, step: int) -> None:
        """Call this on all ranks before the update. An overflow of fp16 gradients is the scaler's business."""
        if failed := self._settle(f"at step {step + 1}"):
            error = FloatingPointError(
                f"The loss is not finite at step {step + 1} on {failed}. Training stopped before that update. If one "
                "model rules out (-inf) a token that the other allows, a KL is infinite: use `jsd` or a skew KL. "
                "Otherwise look for fp16 activations that overflow (use bf16) or a learning rate that is too high."
            )
            raise on_all_ranks(error)

    def flush(self) -> dict[str, float]:
        """The means since the last flush. All ranks must call this."""
        if self._settled is None:
            self._settle("in evaluation")
        settled, self._settled = self._settled or {}, None
        return {name: total / count for name, (total, count) in settled.items() if count}

    def _detached(self, value: Tensor | float) -> Tensor | float:
        return value.detach().to(self.device, torch.float32).reshape(()) if isinstance(value, Tensor) else value

    def _vector(self, values: list[Tensor | float], size: int, start: int = 0) -> Tensor:
        parts = [x if isinstance(x, Tensor) else torch.full((), float(x), device=self.device) for x in values]
        vector = torch.stack(parts) if parts else torch.zeros(0, device=self.device)
        return F.pad(vector, (start, size - start - len(parts)))

    def _settle(self, when: str) -> str:
        """Sum over the ranks, and name those whose loss was not finite."""
        own, flags = self._own, [self._not_finite, self._broken_teacher]
        self._own, self._not_finite, self._broken_teacher = {}, 0.0, 0.0
        values = [value for pair in own.values() for value in pair]
        fingerprint = zlib.crc32(repr(list(own)).encode()) >> 8  # Small enough to be exact in fp32.
        about_rank = self._vector([*flags, fingerprint], 3 * world_size(), start=3 * rank())
        vector = torch.cat([self._vector(values[:_ROOM], _ROOM), about_rank])
        read = (reduce(vector, "sum") if world_size() > 1 else vector).tolist()
        not_finite, broken_teacher, fingerprints = (read[_ROOM + i :: 3] for i in range(3))
        if any(broken_teacher):  # As the stand-ins of a teacher that has failed are.
            self.raise_any_failure()
            raise on_all_ranks(broken_teacher_error(f"{when} on {_ranks(broken_teacher)}"))

        if len(set(fingerprints)) == 1 and len(values) <= _ROOM:
            sums = list(zip(own, read[0::2], read[1::2], strict=False))
        else:
            sums = gathered([(name, float(total), float(count)) for name, (total, count) in own.items()])
        self._settled = self._settled or {}
        for name, total, count in sums:
            before = self._settled.get(name, (0.0, 0.0))
            self._settled[name] = before[0] + total, before[1] + count
        return _ranks(not_finite)


def _ranks(flags: list[float]) -> str:
    return ", ".join(f"rank {each}" for each, flag in enumerate(flags) if flag)


def broken_teacher_error(where: str) -> FloatingPointError:
    return FloatingPointError(
        f"The teacher's outputs are not finite {where}. The run has stopped, and nothing was trained on them. "
        "Check the teacher's weights. If it runs in fp16, use bf16 or fp32."
    )
