"""Teaches a student to call a calculator, from questions alone.

No small teacher calls tools, so the first run fine-tunes one on made-up conversations and keeps it.
"""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any

import quality
from datasets import Dataset
from quality import DTYPE, STUDENT, TEACHER
from transformers import AutoTokenizer
from transformers.utils import get_json_schema
from trl.chat_template_utils import qwen2_5_chat_template

import gkd_plus

TUNED_TEACHER = Path("runs/tool_use/teacher")
SIZES = {"teacher": 128, "train": 320, "validation": 50, "test": 100}
QUESTIONS = ["What is {} times {}?", "Multiply {} by {}.", "A box holds {} nails. How many are in {} boxes?"]
COMMON = quality.OPTIONS | {"model_init_kwargs": {"dtype": DTYPE}, "logging_steps": 4}
SETTINGS = {"max_steps": 32, "per_device_train_batch_size": 4, "learning_rate": 2e-3, "beta": 0.0}


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return int(a) * int(b)


def pairs(split: str) -> list[tuple[int, int]]:
    """Of three-digit numbers. No pair is in two splits."""
    drawn = iter(random.Random(0).sample(range(900 * 900), sum(SIZES.values())))
    splits = {name: [divmod(next(drawn), 900) for _ in range(size)] for name, size in SIZES.items()}
    return [(100 + a, 100 + b) for a, b in splits[split]]


def asked(a: int, b: int) -> list[dict[str, Any]]:
    question = QUESTIONS[(a + b) % len(QUESTIONS)].format(a, b)
    return [{"role": "system", "content": "You are a helpful assistant."}, {"role": "user", "content": question}]


def said(text: str) -> dict[str, Any]:
    return {"role": "assistant", "content": text}


def conversation(a: int, b: int) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    turns = [said("") | {"tool_calls": [call]}, {"role": "tool", "content": str(a * b)}, said(f"It is {a * b}.")]
    return {"prompt": asked(a, b), "completion": turns, "tools": [get_json_schema(multiply)]}


def parts() -> dict[str, Any]:
    """SmolLM2's own template shows no tools. Qwen2.5's does, and marks turns with the same tokens."""
    tokenizer = AutoTokenizer.from_pretrained(STUDENT)
    tokenizer.chat_template = qwen2_5_chat_template
    return {"processing_class": tokenizer, "peft_config": quality.lora()}


def tune_teacher(folder: str) -> None:
    rows = Dataset.from_list([conversation(*pair) for pair in pairs("teacher")])
    args = gkd_plus.SFTConfig(folder, per_device_train_batch_size=4, num_train_epochs=1, learning_rate=1e-3, **COMMON)
    trainer = gkd_plus.SFTTrainer(TEACHER, args, train_dataset=rows, **parts())
    trainer.train()
    trainer.model.merge_and_unload().save_pretrained(TUNED_TEACHER)
    trainer.processing_class.save_pretrained(TUNED_TEACHER)


def score(run: argparse.Namespace, method: str, seed: int, folder: str) -> None:
    settings = quality.settings_of(run.set)
    if (key := quality.new_key("products", method, settings, run.split, seed)) is None:
        return
    options = COMMON | SETTINGS | settings | {"seed": seed, "teacher_model_init_kwargs": {"dtype": DTYPE}}
    options |= {"max_completion_length": 96, "max_tool_calling_iterations": 1}
    options |= {"eval_generate": True, "eval_metrics": ["answer_match"], "per_device_eval_batch_size": 25}
    trainer = gkd_plus.DistillationTrainer(
        str(TUNED_TEACHER) if method == "teacher" else STUDENT,
        str(TUNED_TEACHER),
        gkd_plus.DistillationConfig(folder, **options),
        train_dataset=[{"prompt": asked(*pair)} for pair in pairs("train")],
        tools=[multiply],
        **parts(),
    )
    point, logs = {"step": 0, "seconds": 0.0}, {}
    if method == "student":
        done = trainer.train()
        point = {"step": done.global_step, "seconds": round(done.metrics["train_runtime"], 1)}
        logs = trainer.state.log_history[-2]  # Of the last steps. The run's totals follow it.
    rows = [{"prompt": asked(a, b), "completion": [said(str(a * b))]} for a, b in pairs(run.split)]
    found = trainer.evaluate(rows)
    right = round(found["eval_sample_answer_match"] * len(rows))
    point |= quality.summary([1.0] * right + [0.0] * (len(rows) - right), found["eval_sample_stop_rate"])
    quality.keep("products", key, SETTINGS | settings if method == "student" else {}, [point], logs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", help="out of base, teacher and student")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    quality.add_tuning_flags(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not TUNED_TEACHER.exists():
            tune_teacher(scratch)
        for name in arguments.methods:
            for number in arguments.seeds:
                score(arguments, name, number, scratch)
    print(quality.table("products", arguments.split))
