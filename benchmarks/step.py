"""One optimizer step of LoRA distillation, beside TRL's GKDTrainer and DistillationTrainer.

With `--random` it needs no network and no data: the models are random ones of real shapes, and the rows are made up.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import shapes
import torch
from harness import CUDA, DEVICE, check_agreement, measured, medians, one_gpu, report, save
from limit import best_rate, step_operations

CASES = [
    "trl_gkd_off",
    "products_off",
    "gkd_plus_off",
    "gkd_plus_cache",
    "trl_gkd_on",
    "trl_distillation_on",
    "gkd_plus_on",
]
CASES += [] if CUDA else ["gkd_plus_blas_off", "gkd_plus_blas_on"]  # With the matrix products of TRL, and no oneDNN.
DTYPE = "bfloat16" if CUDA else "float32"


def rows(args: argparse.Namespace) -> list[dict[str, Any]]:
    """As many rows as the steps use. They are sorted and never shuffled, which saves TRL most of its padding."""
    count = args.batch * args.accumulation * args.steps
    pairs = list(map(json.loads, args.data.read_text().splitlines()[:count])) if args.data else shapes.pairs(count)
    ordered, size = [], args.batch * args.accumulation
    for start in range(0, count, size):
        ordered += sorted(pairs[start : start + size], key=lambda pair: len(pair["question"] + pair["answer"]))
    return [conversation(pair | {"question": "-" * args.opening + pair["question"]}) for pair in ordered]


def conversation(pair: dict[str, str]) -> dict[str, Any]:
    roles = {"user": "question", "assistant": "answer"}
    return {"messages": [{"role": role, "content": pair[key]} for role, key in roles.items()]}


def build_cache(args: argparse.Namespace, folder: str) -> None:
    data = Path(folder, "rows.jsonl")
    data.write_text("\n".join(map(json.dumps, rows(args))))
    options = {"model_name_or_path": args.student, "teacher_model_name_or_path": args.teacher, "dataset_name": data}
    options |= {"teacher_model_init_kwargs": json.dumps({"dtype": DTYPE}), "teacher_cache_dir": folder, "lmbda": 0}
    flags = [f"--{key}={value}" for key, value in options.items()]
    subprocess.run([sys.executable, "-m", "gkd_plus", "cache", f"--output_dir={folder}", *flags], check=True)


def build_trainer(args: argparse.Namespace, folder: str) -> Any:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer

    config: dict[str, Any] = {"use_cpu": not CUDA, "bf16": CUDA, "activation_checkpointing": False, "report_to": "none"}
    config |= {"per_device_train_batch_size": args.batch, "gradient_accumulation_steps": args.accumulation}
    config |= {"max_steps": args.steps, "save_strategy": "no", "logging_steps": 1, "beta": 0.5, "temperature": 1.0}
    config |= {"model_init_kwargs": {"dtype": DTYPE}, "teacher_model_init_kwargs": {"dtype": DTYPE}}
    config |= json.loads(args.options)
    data = rows(args)
    if args.case == "trl_distillation_on":
        from trl import DistillationConfig as Config
        from trl import DistillationTrainer as Trainer

        config |= {"max_completion_length": args.new_tokens, "shuffle_dataset": False}
        data = [{"prompt": row["messages"][:1]} for row in data]
    else:
        if args.case.startswith("trl"):
            from trl.experimental.gkd import GKDConfig as Config
            from trl.experimental.gkd import GKDTrainer as Trainer
        else:
            from gkd_plus import GKDConfig as Config
            from gkd_plus import GKDTrainer as Trainer
        config |= {"lmbda": float(args.case.endswith("_on")), "max_new_tokens": args.new_tokens}
        config["train_sampling_strategy"] = "sequential"
        config |= {"teacher_cache_dir": args.cache} if args.case == "gkd_plus_cache" else {}
    return Trainer(
        model=args.student,
        teacher_model=args.teacher,
        args=Config(folder, **config),
        train_dataset=Dataset.from_list(data),
        processing_class=AutoTokenizer.from_pretrained(args.student),
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )


def run_case(args: argparse.Namespace, folder: str) -> dict[str, Any]:
    trainer = build_trainer(args, folder)
    if args.case == "products_off":
        size, timed = args.batch * args.accumulation, range(args.steps)[1:] or [0]
        operations = [step_operations(trainer, trainer.train_dataset[i * size : (i + 1) * size]) for i in timed]
        return {"seconds": sum(operations) / len(timed) / best_rate()}
    torch.backends.mkldnn.enabled = "blas" not in args.case
    return time_steps(trainer, args.steps)


def time_steps(trainer: Any, steps: int) -> dict[str, Any]:
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if CUDA:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    ends: list[float] = []
    trainer.add_callback(Clock())
    with measured() as result:
        trainer.train()
    if steps > 1:  # The first step also builds kernels.
        result["seconds"] = (ends[-1] - ends[0]) / (steps - 1)
    first, last = trainer.state.log_history[0], trainer.state.log_history[steps - 1]
    if getattr(getattr(trainer, "distillation_parts", None), "by_tokens", None):  # Which of the paths were taken.
        from gkd_plus.models.fast.end_to_end import end_to_end_of

        parts = trainer.distillation_parts
        result |= {"micro_batch_tokens": parts.by_tokens.limits.micro_batch}
        result |= {"fixed_shapes": parts.loaded.writer.decoder.is_on, "one_call": end_to_end_of(trainer.model).one_call}
    return result | {"loss": first["loss"]} | {key: value for key, value in last.items() if key.startswith("time/")}


def table(results: dict[str, dict[str, Any]]) -> str:
    """Speed is against TRL's quicker trainer for the job, and memory against its GKDTrainer."""
    lines = ["| Case | Seconds a step | Speed-up | Peak MiB | Share of TRL GKD's |", "|---|---|---|---|---|"]
    for case, result in results.items():
        on_policy = case.endswith("_on")
        peers = [r for name, r in results.items() if name.startswith("trl") and name.endswith("_on") == on_policy]
        gkd = results.get("trl_gkd_on" if on_policy else "trl_gkd_off")
        speed = f"{min(peer['seconds'] for peer in peers) / result['seconds']:.1f}" if peers else ""
        share = f"{result['peak_mib'] / gkd['peak_mib']:.2f}" if gkd and "peak_mib" in result else ""
        peak = f"{result['peak_mib']:,.0f}" if "peak_mib" in result else ""
        lines.append(f"| {case} | {result['seconds']:.2f} | {speed} | {peak} | {share} |")
    return "\n".join(lines)


def compare(args: argparse.Namespace, folder: str) -> None:
    one_gpu()
    if args.random:
        for seed, role in enumerate(("student", "teacher")):
            setattr(args, role, shapes.write_model(getattr(args, role), Path(folder, role), seed, DTYPE, DEVICE))
        if CUDA:
            torch.cuda.empty_cache()
    cache = Path(folder, "cache")
    cache.mkdir()
    if "gkd_plus_cache" in args.cases:
        build_cache(args, str(cache))
    sys.argv += ["--cache", str(cache), "--student", args.student, "--teacher", args.teacher]
    results = medians(args.cases, args.repeats)
    save("step_random" if args.random else "step", results)
    print(table(results))
    # On-policy, each trainer draws its own samples, so its loss can only be close.
    for on_policy, tolerance in ((False, 5e-2 if CUDA else 1e-4), (True, 0.25)):
        if losses := {
            case: r["loss"] for case, r in results.items() if "loss" in r and case.endswith("_on") == on_policy
        }:
            check_agreement(losses, tolerance)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="JSONL with `question` and `answer`, such as GSM8K")
    parser.add_argument("--random", action="store_true", help=f"the models are shapes out of {list(shapes.SHAPES)}")
    for name in ("--student", "--teacher"):
        parser.add_argument(name)
    for name, default in {"batch": 4, "accumulation": 4, "new_tokens": 128, "steps": 3, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--opening", type=int, default=0, help="characters with which every question opens")
    parser.add_argument("--options", default="{}", help="more options for every trainer, as JSON")
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    for name in ("--case", "--cache"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    if parser.parse_args().random:
        student, teacher = ("qwen2.5-0.5b", "qwen2.5-7b") if CUDA else ("small", "medium")
        parser.set_defaults(student=student, teacher=teacher, repeats=1, steps=3 if CUDA else 2)
        os.environ["HF_HUB_OFFLINE"] = "1"
    else:
        student, teacher = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
        parser.set_defaults(student=student, teacher=teacher, steps=10 if CUDA else 1)
    args = parser.parse_args()
    if not (args.data or args.random):
        parser.error("give a data file, or --random")
    return args


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        options = arguments()
        if options.case:
            report(run_case(options, scratch))
        else:
            compare(options, scratch)
