"""Checks that every trainer makes."""

import os
from typing import Any

import torch
from torch import Tensor

from ..distributed import any_rank, gathered, rank


def uses_fsdp(args: Any) -> bool:
    return bool(args.fsdp) or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def uses_zero3(args: Any) -> bool:
    return getattr(args.deepspeed_plugin, "zero_stage", 0) == 3


def student_is_sharded(args: Any) -> bool:
    return uses_zero3(args) or uses_fsdp(args)


def refuse_data_parallel(args: Any) -> None:
    if args.n_gpu > 1:
        raise ValueError(
            f"This process sees {args.n_gpu} GPUs, so Trainer would use nn.DataParallel, which can freeze and is not "
            f"supported. Start it with `accelerate launch --multi_gpu --num_processes {args.n_gpu} SCRIPT ...`, or "
            "choose one GPU with `CUDA_VISIBLE_DEVICES=0`."
        )


def stop_unless_finite(loss: Tensor, step: int) -> None:
    """Called before the backward pass, on all ranks. An overflow of fp16 gradients is the scaler's business."""
    bad = not bool(torch.isfinite(loss))
    if any_rank(bad):
        found = ", ".join(gathered([f"rank {rank()}"] if bad else []))
        raise FloatingPointError(
            f"The loss is not finite at step {step} on {found}. Training stopped before that update. If one model "
            "rules out (-inf) a token that the other allows, a KL is infinite: use `jsd` or a skew KL. Otherwise look "
            "for fp16 activations that overflow (use bf16) or a learning rate that is too high."
        )
