"""Wrote `random_split`, at commit e3b4b35: `python -m tests.stored.write_split tests/stored/random_split`.

That release held rows out at random, and cut rows at 1,024 tokens. Both sides of this split have a longer row.
"""

import json
import os
import sys
from pathlib import Path

from datasets import Dataset

from gkd_plus.cli.main import run
from tests import tiny

RECIPE = tiny.SGD | {"model_name_or_path": "student", "teacher_model_name_or_path": "teacher", "max_new_tokens": 4}
RECIPE |= {"dataset_name": "rows.jsonl", "test_split_size": 0.3, "per_device_train_batch_size": 4, "lmbda": 0}
SAVING = {"use_peft": True, "lora_r": 2, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
SAVING |= {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3}
RECIPES = {
    "run": SAVING | {"eval_metrics": ["token_f1"], "output_dir": "run"},
    "sft": SAVING | {"output_dir": "sft"},
    "cached": {"teacher_cache_dir": "cache", "output_dir": "cached", "max_steps": 2, "do_eval": True},
}

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    for seed, name in enumerate(("student", "teacher")):
        tiny.model(seed=seed, width=8, tie_word_embeddings=True, max_position_embeddings=2048).save_pretrained(name)
        tiny.tokenizer().save_pretrained(name)
    rows = [{"question": q + " cat" * 1100 * (i < 2), "answer": a} for i, (q, a) in enumerate(tiny.pairs(10))]
    Dataset.from_list(rows).to_json("rows.jsonl")
    for name, options in RECIPES.items():
        recipe = {key: value for key, value in (RECIPE | options).items() if (name, key) != ("sft", "lmbda")}
        Path(f"{name}.yaml").write_text(json.dumps(recipe, indent=1))
    for command, name in (("cache", "cached"), ("gkd", "cached"), ("gkd", "run"), ("eval", "run"), ("sft", "sft")):
        run([command, "--config", f"{name}.yaml"])
    unread = ("*/**/training_args.bin", "*/**/README.md", "*/checkpoint-*/tokenizer*", "cached/[cmt][ho]*")
    for path in {path for pattern in unread for path in Path().glob(pattern)}:
        path.unlink()  # Nothing reads these back, and some name this machine.
