"""Distils SmolLM2 into distilgpt2, which has another tokenizer, beside TRL's GOLDTrainer.

`score` trains each named method with each seed on the task `fields`, and keeps the results with the proving ground's.
`step` times one step of each trainer on longer rows.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import quality
import step
from datasets import Dataset
from harness import medians, one_gpu, report, save
from quality import DTYPE, TEACHER
from tasks import Rows, Task, fields
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl.experimental.gold import GOLDConfig, GOLDTrainer

import gkd_plus
from gkd_plus.alignment.aligner import Aligner
from gkd_plus.data.encode.chat import PLAIN_TEMPLATE

STUDENT = "distilbert/distilgpt2"
ANSWERS = Path("runs/two_tokenizers/answers.json")
MIXED = {"lmbda": 0.5, "beta": 0.0}
GOLD = {"use_uld_loss": True, "uld_use_hybrid_loss": True, "teacher_tokenizer_name_or_path": TEACHER}
GOLD |= {"uld_token_merge_strategy": "bayesian", "uld_crossentropy_weight": 1.0}  # The best of three on validation.
# 4 and 5 stand for the last two steps of the loss: a cell for a chunk's own text, and ruled-out cells.
METHODS: dict[str, dict[str, Any]] = {
    "aligned": MIXED,
    "aligned-without-4-5": MIXED | {"splits": False, "rules_out": False},
    "aligned-without-5": MIXED | {"rules_out": False},
    "fine-tuning": {},
    "gold": MIXED | GOLD,
}
CASES = [f"{trainer}_{policy}" for policy in ("off", "on") for trainer in ("gold", "aligned", "same_tokenizer")]


def tokenizer_of(name: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def build(method: str, rows: list[Any], folder: str, new_tokens: int, options: dict[str, Any], **parts: Any) -> Any:
    options = quality.OPTIONS | options
    set_seed(options.get("seed", 0))
    student, tokenizer = AutoModelForCausalLM.from_pretrained(STUDENT, dtype=DTYPE), tokenizer_of(STUDENT)
    if method == "same_tokenizer":  # The same work. Its text is nonsense, and like distilgpt2's it does not stop.
        tokenizer = tokenizer_of(TEACHER)
        student.resize_token_embeddings(len(tokenizer))
        student.generation_config.eos_token_id = tokenizer.eos_token_id
    parts |= {"model": student, "processing_class": tokenizer, "peft_config": quality.lora()}
    parts["train_dataset"] = Dataset.from_list(rows)
    if method == "fine-tuning":
        parts["train_dataset"] = parts["train_dataset"].map(_prompt_and_completion, remove_columns="messages")
        return gkd_plus.SFTTrainer(args=gkd_plus.SFTConfig(folder, **options), **parts)
    options["teacher_model_init_kwargs"] = {"dtype": DTYPE}
    if method == "gold":
        args = GOLDConfig(folder, max_completion_length=new_tokens, **options)
        return GOLDTrainer(teacher_model=TEACHER, args=args, **parts)
    Aligner.splits, Aligner.rules_out = options.pop("splits", True), options.pop("rules_out", True)
    options |= {"max_new_tokens": new_tokens, "align_tokenizers": method != "same_tokenizer"}
    return gkd_plus.GKDTrainer(teacher_model=TEACHER, args=gkd_plus.GKDConfig(folder, **options), **parts)


def _prompt_and_completion(row: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": row["messages"][:1], "completion": row["messages"][1:]}


def answered(task: Task) -> list[dict[str, Any]]:
    """The training rows with the teacher's greedy answers, which every method gets."""
    questions = task.splits["train"]
    if not ANSWERS.exists():
        teacher, tokenizer = quality.loaded(TEACHER), tokenizer_of(TEACHER)
        texts = tokenizer.batch_decode(quality.greedy(teacher, tokenizer, task, questions), skip_special_tokens=True)
        ANSWERS.parent.mkdir(parents=True, exist_ok=True)
        ANSWERS.write_text(json.dumps(texts))
    pairs = zip(questions, json.loads(ANSWERS.read_text()), strict=True)
    return [step.conversation({"question": row["question"], "answer": text}) for row, text in pairs]


def score(args: argparse.Namespace, method: str, seed: int, folder: str) -> None:
    task, settings = fields(None), quality.settings_of(args.set)
    if (key := quality.new_key("fields", method, settings, args.split, seed)) is None:
        return
    rows: Rows = task.splits[args.split]
    curve = quality.Curve(task, rows, tokenizer_of(TEACHER if method == "teacher" else STUDENT), args.points)
    if method in ("base", "teacher"):
        model = quality.loaded(TEACHER if method == "teacher" else STUDENT)
        curve.curve.append({"step": 0, "seconds": 0.0} | quality.scores(model, curve.tokenizer, task, rows))
        return quality.keep("fields", key, {}, curve.curve, {})
    options = {"per_device_train_batch_size": task.rows_a_step // 2, "gradient_accumulation_steps": 2, "seed": seed}
    options |= (
        {"max_steps": task.steps, "logging_steps": task.steps, "learning_rate": 2e-3} | METHODS[method] | settings
    )
    trainer = build(method, answered(task), folder, task.new_tokens, options, callbacks=[curve])
    trainer.train()
    quality.keep("fields", key, METHODS[method] | settings, curve.curve, trainer.state.log_history[0])


def time_case(args: argparse.Namespace, folder: str) -> None:
    method, _, policy = args.case.rpartition("_")
    options = {"per_device_train_batch_size": args.batch, "max_steps": args.steps, "logging_steps": 1}
    options |= (METHODS["gold"] if method == "gold" else MIXED) | {"lmbda": float(policy == "on")}
    report(step.time_steps(build(method, step.rows(args), folder, args.new_tokens, options), args.steps))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(dest="job", required=True)
    scoring, timing = jobs.add_parser("score"), jobs.add_parser("step")
    scoring.add_argument("methods", nargs="*", help=f"out of base, teacher, {', '.join(METHODS)}")
    scoring.add_argument("--seeds", type=int, nargs="+", default=[0])
    quality.add_tuning_flags(scoring)
    scoring.add_argument("--points", type=int, default=1, help="how many times the student is scored")
    timing.add_argument("data", type=Path, help="JSONL with `question` and `answer`, such as GSM8K")
    for name, default in {"batch": 4, "new_tokens": 64, "steps": 2, "repeats": 1}.items():
        timing.add_argument(f"--{name}", type=int, default=default)
    timing.add_argument("--case", help=argparse.SUPPRESS)
    timing.set_defaults(accumulation=1, opening=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.job == "score":
            for each_seed in given.seeds:
                for name in given.methods:
                    score(given, name, each_seed, scratch)
            print(quality.table("fields", given.split))
        elif given.case:
            time_case(given, scratch)
        else:
            one_gpu()
            save("two_tokenizers", medians(CASES, given.repeats))
