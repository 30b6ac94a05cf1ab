"""One optimizer step of LoRA distillation, beside TRL's GKDTrainer and DistillationTrainer."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import CUDA, check_agreement, measured, medians, report, save

CASES = ["trl_gkd_off", "gkd_plus_off", "gkd_plus_cache", "trl_gkd_on", "trl_distillation_on", "gkd_plus_on"]
DTYPE = "bfloat16" if CUDA else "float32"


def rows(args: argparse.Namespace) -> list[dict[str, Any]]:
    """As many question/answer rows as the steps use, so that every trainer sees the same ones."""
    pairs = map(json.loads, args.data.read_text().splitlines()[: args.batch * args.accumulation * args.steps])
    roles = {"user": "question", "assistant": "answer"}
    return [{"messages": [{"role": role, "content": pair[key]} for role, key in roles.items()]} for pair in pairs]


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
    data = rows(args)
    if args.case == "trl_distillation_on":
        from trl import DistillationConfig as Config
        from trl import DistillationTrainer as Trainer

        config["max_completion_length"] = args.new_tokens
        data = [{"prompt": row["messages"][:1]} for row in data]
    else:
        if args.case.startswith("trl"):
            from trl.experimental.gkd import GKDConfig as Config
            from trl.experimental.gkd import GKDTrainer as Trainer
        else:
            from gkd_plus import GKDConfig as Config
            from gkd_plus import GKDTrainer as Trainer
        config |= {"lmbda": float(args.case.endswith("_on")), "max_new_tokens": args.new_tokens}
        config |= {"teacher_cache_dir": args.cache} if args.case == "gkd_plus_cache" else {}
    return Trainer(
        model=args.student,
        teacher_model=args.teacher,
        args=Config(folder, **config),
        train_dataset=Dataset.from_list(data),
        processing_class=AutoTokenizer.from_pretrained(args.student),
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )


def run_case(args: argparse.Namespace, folder: str) -> None:
    trainer = build_trainer(args, folder)
    with measured() as result:
        trainer.train()
    log = trainer.state.log_history[0]
    kept = {key: value for key, value in log.items() if key == "loss" or key.startswith("time/")}
    report(result | kept | {"seconds": result["seconds"] / args.steps})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL with `question` and `answer`, such as GSM8K")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    for name, default in {
        "batch": 4,
        "accumulation": 4,
        "new_tokens": 128,
        "steps": 10 if CUDA else 1,
        "repeats": 3,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    for name in ("--case", "--cache"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.case:
            run_case(args, folder)
        else:
            if "gkd_plus_cache" in args.cases:
                build_cache(args, folder)
            sys.argv += ["--cache", folder]
            results = medians(args.cases, args.repeats)
            losses = {case: result["loss"] for case, result in results.items()}
            # On-policy, each trainer draws its own samples, so its loss can only be close.
            for on_policy, tolerance in ((False, 5e-2 if CUDA else 1e-4), (True, 0.25)):
                check_agreement(
                    {k: v for k, v in losses.items() if k.endswith("_on") == on_policy} or {"": 0}, tolerance
                )
            save("step", results)
