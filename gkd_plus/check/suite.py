"""Which checks run here, and how far each may be off."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..core.distributed import gathered, world_size
from . import parts, training
from .bench import Bench

# Each is at least three times the error that rounding gives on a CPU, and well below that of a real fault.
FP32, BF16 = 1e-3, 0.1
_GAP = 0.5  # Between two logits in 16 bits. A token that is chosen blindly is about 3 below the best.
_SAMPLING_NOISE = 0.025  # Over four standard deviations of a share of 8,000 draws.


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Bench], float]
    limit: float
    collective: bool = False  # The ranks talk to each other in it.


@dataclass(frozen=True)
class Result:
    name: str
    limit: float
    verdict: str  # `ok`, `MISMATCH`, `FAILED` or `skipped`.
    error: float | None = None
    reason: str = ""

    @property
    def passed(self) -> bool:
        return self.verdict in ("ok", "skipped")


def checks(device: torch.device) -> list[Check]:
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported()
    launcher_mixes = os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"  # It then applies to every step.
    precisions = [False] * (not launcher_mixes) + [True] * (has_bf16 or launcher_mixes)
    usual = precisions[0]

    def step(name: str, bf16: bool = usual, **options: Any) -> Check:
        run = partial(training.step, bf16=bf16, **options)
        return Check(f"{name}, {'bf16' if bf16 else 'fp32'}", run, BF16 if bf16 else FP32, collective=True)

    greedy, random = parts.greedy_sampler, parts.random_sampler
    half, half_name = (torch.bfloat16, "bf16") if has_bf16 else (torch.float16, "fp16")
    found = [
        Check("loss kernel, fp32", partial(parts.loss, dtype=torch.float32), FP32),
        Check(f"loss kernel, {half_name}", partial(parts.loss, dtype=half), BF16),
        Check("padding-free SDPA, fp32", partial(parts.row_by_row, dtype=torch.float32), FP32, collective=True),
        Check(f"padding-free SDPA, {half_name}", partial(parts.row_by_row, dtype=half), BF16, collective=True),
        Check(f"attention in one call, {half_name}", partial(parts.in_one_call, dtype=half), BF16, collective=True),
        Check(f"padding-free flash attention, {half_name}", partial(parts.flash_attention, dtype=half), BF16),
        Check("greedy sampler, fp32", partial(greedy, fixed_shapes=False), FP32, collective=True),
        Check("random sampler, fp32", partial(random, fixed_shapes=False), _SAMPLING_NOISE, collective=True),
        Check("greedy with fixed shapes, fp32", partial(greedy, fixed_shapes=True), FP32, collective=True),
        Check(f"greedy with fixed shapes, {half_name}", partial(greedy, fixed_shapes=True, dtype=half), _GAP, True),
        Check("random with fixed shapes, fp32", partial(random, fixed_shapes=True), _SAMPLING_NOISE, collective=True),
        *(step("training step", bf16, teacher_sharding="replicate") for bf16 in precisions),
        step("micro-batches of 64 tokens", micro_batch_tokens=64),
        step("micro-batches by free memory", micro_batch_tokens="auto"),
    ]
    if world_size() > 1:
        return [
            *found,
            step("step with a sharded teacher", teacher_sharding="shard"),
            step("step with a sharded, offloaded teacher", teacher_sharding="shard", teacher_offload=True),
        ]
    return [
        *found,
        step("step with an offloaded teacher", teacher_offload=True),
        Check("sharded teacher, fp32", partial(training.lone_sharded_teacher, offload=False), FP32),
        Check("sharded, offloaded teacher, fp32", partial(training.lone_sharded_teacher, offload=True), FP32),
    ]


def run_checks(device: torch.device) -> Iterator[Result]:
    """Each check's worst result on any rank. All ranks must call this."""
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), device)
        bench.write_models()
        for check in checks(device):
            results = gathered([_attempt(check, bench)])
            yield max(results, key=lambda result: (not result.passed, result.error or 0))


def _attempt(check: Check, bench: Bench) -> Result:
    try:
        error = check.run(bench)
    except parts.Skipped as reason:
        return Result(check.name, check.limit, "skipped", reason=str(reason))
    except Exception as failure:
        if check.collective and world_size() > 1:  # The others may be waiting for this rank, so it must end them.
            raise RuntimeError(f"The check `{check.name}` could not run.") from failure
        logging.getLogger(__name__).exception("The check `%s` could not run.", check.name)
        return Result(check.name, check.limit, "FAILED", reason=f"{type(failure).__name__}: {failure}")
    return Result(check.name, check.limit, "ok" if error <= check.limit else "MISMATCH", error)
