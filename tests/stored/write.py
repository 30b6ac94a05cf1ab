"""Writes a set of stored files with today's code: `python -m tests.stored.write tests/stored/NAME`.

Add a set when a format changes. Never rewrite one, since each stands for what users of a release have on disk.
"""

import json
import os
import sys
from pathlib import Path

from datasets import Dataset

from gkd_plus import shrink_model
from gkd_plus.cli.main import run
from tests import tiny

RECIPE = tiny.SGD | {"model_name_or_path": "student", "teacher_model_name_or_path": "teacher", "max_new_tokens": 4}
RECIPE |= {"dataset_name": "rows.jsonl", "per_device_train_batch_size": 2, "learning_rate": 0.01}
RECIPES = {
    "cached": {"lmbda": 0, "seq_kd": True, "temperature": 0, "teacher_cache_dir": "cache", "output_dir": "cached"},
    "run": {"lmbda": 0, "hidden_weight": 1, "use_peft": True, "lora_r": 2, "max_steps": 2, "output_dir": "run"}
    | {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch", "lora_target_modules": "all-linear"}
    | {"eval_dataset_name": "rows.jsonl", "eval_on_start": True, "eval_generate": True},
}

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    student = shrink_model(tiny.model(width=8, layers=3, tie_word_embeddings=True), [0, 2])
    for name, model in {"student": student, "teacher": tiny.model(seed=1, layers=4, tie_word_embeddings=True)}.items():
        model.save_pretrained(name)
        tiny.tokenizer().save_pretrained(name)
    Dataset.from_list([{"question": q, "answer": a} for q, a in tiny.pairs(4)]).to_json("rows.jsonl")
    for name, options in RECIPES.items():
        Path(f"{name}.yaml").write_text(json.dumps(RECIPE | options, indent=1))
    run(["cache", "--config", "cached.yaml"])
    run(["gkd", "--config", "run.yaml"])
    for path in [*Path().rglob("training_args.bin"), *Path().rglob("README.md"), *Path("run").rglob("tokenizer*")]:
        path.unlink()  # Nothing reads these back, and some name this machine.
