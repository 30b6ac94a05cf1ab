"""The memory that `gkd-plus inspect` estimates, beside the peak of real ranks, in bf16 with random models."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import shapes
import torch
from harness import CUDA, measured, memory, report, run_ranks, save

LAYOUTS = {"ddp": "ddp", "zero2": "zero2, teacher sharded", "zero3": "zero3", "fsdp2": "fsdp2"}
ROWS, LENGTH, NEW_TOKENS = 2, 256, 4


def lora(args: argparse.Namespace) -> Any:
    from peft import LoraConfig

    return LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if args.tuning == "lora" else None


def layout_options(layout: str) -> dict[str, Any]:
    if layout == "fsdp2":
        sys.path.append(str(Path(__file__).parents[1]))
        from tests.ranks.fsdp import use_fsdp2

        use_fsdp2()
        torch.distributed.init_process_group("nccl" if CUDA else "gloo")
    if not layout.startswith("zero"):
        return {}
    # The estimate leaves out DeepSpeed's buckets and what it keeps gathered. By default they would dwarf these models.
    zero = {f"stage3_{name}": 0 for name in ("max_live_parameters", "max_reuse_distance", "prefetch_bucket_size")}
    zero |= {"stage": int(layout[-1]), "reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6}
    auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    return {"deepspeed": {"zero_optimization": zero, "bf16": {"enabled": True}, **auto}, "teacher_sharding": "shard"}


def run_rank(args: argparse.Namespace) -> None:
    from datasets import Dataset

    from gkd_plus import GKDConfig, GKDTrainer

    options = {"use_cpu": not CUDA, "bf16": True, "report_to": "none", "save_strategy": "no", "max_steps": 2}
    options |= {"per_device_train_batch_size": ROWS, "gradient_accumulation_steps": 2, "lmbda": 1.0}
    options |= {"model_init_kwargs": {"dtype": "bfloat16"}, "teacher_model_init_kwargs": {"dtype": "bfloat16"}}
    config = GKDConfig(args.folder, max_new_tokens=NEW_TOKENS, **options | layout_options(args.layout))
    rows = Dataset.from_list([{"prompt": chr(65 + i % 26) * (LENGTH - NEW_TOKENS)} for i in range(64)])
    libraries = 0 if CUDA else memory("RssAnon")
    models = [f"{args.folder}/{role}" for role in ("student", "teacher")]
    trainer = GKDTrainer(*models, config, train_dataset=rows, peft_config=lora(args))
    with measured() as result:
        trainer.train()
    report({"mib": result["peak_mib"] - (0 if CUDA else libraries + memory("RssFile"))})
    torch.distributed.destroy_process_group()


def compare(args: argparse.Namespace, folder: str) -> None:
    from gkd_plus.cli.memory import Work, estimate, measure

    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # Freed tensors then leave the resident memory at once.
    for seed, role in enumerate(("student", "teacher")):  # In fp32, so that loading copies them out of the file.
        shapes.write_model(getattr(args, role), Path(folder, role), seed, "float32", "cpu")
    results, half = {}, {"dtype": torch.bfloat16}
    for args.tuning in ("full", "lora"):
        sizes = measure(shapes.config(args.student), half, lora(args)), measure(shapes.config(args.teacher), half)
        estimates = estimate(*sizes, args.ranks, Work(ROWS * LENGTH, 2 * ROWS * LENGTH, 2 * ROWS * LENGTH))
        for layout in args.layouts:
            flags = [f"--layout={layout}", f"--tuning={args.tuning}", f"--folder={folder}"]
            peak = max(rank["mib"] for rank in run_ranks(args.ranks, [__file__, *flags]))
            estimated, case = 1024 * estimates[LAYOUTS[layout]]["total"], f"{layout}, {args.tuning}"
            results[case] = {"measured_mib": round(peak), "estimated_mib": round(estimated)}
            print(case, results[case], f"{estimated / peak:.2f}", flush=True)
    save("memory", results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--student", "--teacher"):
        parser.add_argument(name, choices=shapes.SHAPES, default="qwen2.5-1.5b" if CUDA else "medium")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    for name in ("--layout", "--tuning", "--folder"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.layout:
        run_rank(options)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(options, scratch)
