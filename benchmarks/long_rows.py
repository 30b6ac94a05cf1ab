"""An off-policy step on one long row beside TRL's GKDTrainer, with random models and activation checkpointing."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import shapes
import step
from harness import CUDA, DEVICE, check_agreement, medians, one_gpu, report, save

TRAINERS = ("trl_gkd_off", "gkd_plus_off")
_TEMPLATE_TOKENS = 19


def run_case(args: argparse.Namespace, folder: str) -> None:
    args.case, _, tokens = args.case.partition(":")
    question = int(tokens) // 4  # A letter is one token.
    pair = {"question": "q" * question, "answer": "a" * (int(tokens) - question - _TEMPLATE_TOKENS)}
    args.data = Path(folder, "rows.jsonl")
    args.data.write_text(f"{json.dumps(pair)}\n" * args.steps)
    args.options = json.dumps({"max_length": int(tokens) + args.new_tokens, "activation_checkpointing": True})
    report(step.run_case(args, folder))


def compare(args: argparse.Namespace, folder: str) -> None:
    one_gpu()
    for seed, role in enumerate(("student", "teacher")):
        sys.argv += [f"--{role}", shapes.write_model(getattr(args, role), Path(folder, role), seed, step.DTYPE, DEVICE)]
    results = medians([f"{trainer}:{tokens}" for tokens in args.tokens for trainer in TRAINERS], args.repeats)
    save("long_rows", results)
    for tokens in args.tokens:
        check_agreement({name: results[f"{name}:{tokens}"]["loss"] for name in TRAINERS}, 5e-2 if CUDA else 1e-4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 8192])
    parser.add_argument("--student", default="qwen2.5-0.5b" if CUDA else "small", help="a shape out of shapes.py")
    parser.add_argument("--teacher", default="qwen2.5-7b" if CUDA else "medium")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--case", help=argparse.SUPPRESS)
    parser.set_defaults(batch=1, accumulation=1, steps=3 if CUDA else 1, new_tokens=1, opening=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (run_case if options.case else compare)(options, scratch)
