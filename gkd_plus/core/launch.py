"""How a run was launched."""

import os

from accelerate import Accelerator
from accelerate.state import is_initialized
from accelerate.utils import GradientAccumulationPlugin
from transformers import TrainingArguments


def uses_fsdp(args: TrainingArguments) -> bool:
    return bool(args.fsdp) or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def uses_zero3(args: TrainingArguments) -> bool:
    return getattr(args.deepspeed_plugin, "zero_stage", 0) == 3


def student_is_sharded(args: TrainingArguments) -> bool:
    return uses_zero3(args) or uses_fsdp(args)


def refuse_data_parallel(args: TrainingArguments) -> None:
    if args.n_gpu > 1:
        raise ValueError(
            f"This process sees {args.n_gpu} GPUs, so Trainer would use nn.DataParallel, which can freeze and is not "
            f"supported. Start it with `accelerate launch --multi_gpu --num_processes {args.n_gpu} SCRIPT ...`, or "
            "choose one GPU with `CUDA_VISIBLE_DEVICES=0`."
        )


def lone_accelerator(args: TrainingArguments) -> Accelerator:
    """For a command that runs models without a trainer."""
    one_batch = GradientAccumulationPlugin(num_steps=1)  # A launcher's `auto` is for Trainer alone.
    # After a trainer, accelerate has the plugin already, and takes no other.
    plugin = None if is_initialized() else args.deepspeed_plugin
    return Accelerator(
        gradient_accumulation_plugin=one_batch, mixed_precision=args.mixed_precision, deepspeed_plugin=plugin
    )
