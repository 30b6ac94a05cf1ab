"""How a run was launched."""

import os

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
