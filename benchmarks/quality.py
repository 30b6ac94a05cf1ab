"""Which method gives the better student? Distils SmolLM2-135M on Self-Instruct tasks, and judges it on others.

All methods share their settings, which are fixed here. Each finished run is kept, so the study can be continued.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from harness import CUDA, save
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback

import gkd_plus
from gkd_plus.data.formats import read_example

STUDENT = "HuggingFaceTB/SmolLM2-135M"
METHODS: dict[str, dict[str, Any] | None] = {
    "base": None,
    "teacher": None,
    "SFT": {"lmbda": 0.0, "distill_weight": 0.0, "ce_weight": 1.0},
    "sequence KD": {"lmbda": 0.0, "seq_kd": True, "distill_weight": 0.0, "ce_weight": 1.0},
    "supervised KD": {"lmbda": 0.0, "beta": 0.0},
    "mixed GKD": {"lmbda": 0.5, "beta": 0.5},
    "on-policy reverse KL": {"lmbda": 1.0, "beta": 1.0},
    "TRL mixed GKD, equal time": {"lmbda": 0.5, "beta": 0.5},
    "mixed GKD, head trained": {"lmbda": 0.5, "beta": 0.5},
    "mixed forward KL": {"lmbda": 0.5, "beta": 0.0},
    "mixed forward KL, head trained": {"lmbda": 0.5, "beta": 0.0},
}
SCORES = ("divergence", "rougeL", "stop_rate", "repetition")


class StopAfter(TrainerCallback):
    """Stops at the end of the step that passes the limit, which favours the run that is limited."""

    def __init__(self, seconds: float) -> None:
        self.deadline = time.perf_counter() + seconds

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop |= time.perf_counter() > self.deadline


def conversations(path: Path, tokenizer: Any, longest: int) -> Dataset:
    """Only rows that need no cutting, because TRL would cut them differently."""
    rows = []
    for line in path.read_text().splitlines():
        question, answer = read_example(json.loads(line)).messages
        if len(tokenizer.encode(question["content"])) + len(tokenizer.encode(answer["content"])) <= longest:
            rows.append({"messages": [question, answer]})
    return Dataset.from_list(rows)


def run(name: str, args: argparse.Namespace, done: dict[str, Any]) -> dict[str, Any]:
    folder, tokenizer = args.output_dir / name.replace(" ", "_"), AutoTokenizer.from_pretrained(args.teacher)
    shared = {
        "use_cpu": not CUDA,
        "bf16": CUDA,
        "report_to": "none",
        "save_strategy": "no",
        "max_new_tokens": args.new_tokens,
    }
    shared["teacher_model_init_kwargs"] = {"dtype": "bfloat16" if CUDA else "float32"}
    common = {"teacher_model": args.teacher, "processing_class": tokenizer}
    model, result = args.teacher if name == "teacher" else STUDENT, {}
    if (method := METHODS[name]) is not None:
        library: Any = gkd_plus
        if name.startswith("TRL"):
            from trl.experimental import gkd as library
        options = {
            "learning_rate": 1e-3,
            "lr_scheduler_type": "constant",
            "max_steps": args.steps,
            "activation_checkpointing": False,
        }
        options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "logging_steps": 5}
        head = ["lm_head"] if name.endswith("head trained") else None
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", modules_to_save=head, task_type="CAUSAL_LM")
        data = conversations(args.train, tokenizer, args.longest)
        trainer = library.GKDTrainer(
            model,
            args=library.GKDConfig(str(folder), **shared, **options, **method),
            train_dataset=data,
            peft_config=lora,
            **common,
        )
        trainer.generation_config.eos_token_id = [0, tokenizer.eos_token_id]  # TRL would stop on the base's EOS only.
        if name.startswith("TRL"):
            trainer.add_callback(StopAfter(done["mixed GKD"]["seconds"]))
        start = time.perf_counter()
        trainer.train()
        result = {"seconds": time.perf_counter() - start, "steps": trainer.state.global_step, "train_rows": len(data)}
        trainer.save_model()
        model = str(folder)

    test = Dataset.from_list([json.loads(line) for line in args.test.read_text().splitlines()])
    config = gkd_plus.GKDConfig(
        str(folder), **shared, lmbda=1.0, beta=0.5, max_prompt_length=args.longest, eval_generate=True
    )
    judge = gkd_plus.GKDTrainer(model, args=config, train_dataset=test, **common)
    return result | judge_samples(judge, folder)


def judge_samples(judge: Any, folder: Path) -> dict[str, Any]:
    """The scores of each test row's greedy sample."""
    rows = sorted(judge.row_reader()(list(judge.train_dataset)), key=lambda row: len(row.prompt))
    samples = judge.distillation_parts.sample_evaluation(judge.distillation_parts.evaluation_sampler())
    with torch.no_grad(), judge.accelerator.autocast():
        for start in range(0, len(rows), 44):
            samples.add(rows[start : start + 44])
    (folder / "samples.json").write_text(json.dumps(samples.records))
    scores = {name: [record["scores"].get(name, 0.0) for record in samples.records] for name in SCORES}
    return {"per_row": scores}


def interval(values: Any) -> list[float]:
    means = np.random.default_rng(0).choice(values, (5000, len(values))).mean(1)
    return [round(float(x), 4) for x in (np.mean(values), *np.percentile(means, [2.5, 97.5]))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="JSONL with instruction, input and output")
    parser.add_argument("test", type=Path)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/quality"))
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--new_tokens", type=int, default=64)
    parser.add_argument("--longest", type=int, default=192, help="the most tokens in a training row or a test prompt")
    args = parser.parse_args()
    done: dict[str, Any] = {}
    for name in METHODS:
        path = args.output_dir / f"{name}.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(run(name, args, done)))
        done[name] = json.loads(path.read_text())
    results = {}
    for name, result in done.items():
        rows = result["per_row"]
        results[name] = {key: value for key, value in result.items() if key != "per_row"}
        results[name] |= {score: interval(rows[score]) for score in SCORES}
        for score in ("divergence", "rougeL", "repetition"):
            paired = np.subtract(rows[score], done["mixed GKD"]["per_row"][score])
            results[name][f"{score} minus mixed GKD"] = interval(paired)
    save("quality", results)
