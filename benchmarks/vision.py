"""One on-policy LoRA step with images, beside TRL's DistillationTrainer. Or, with `--score`, some models' task scores.

The student is SmolVLM with half its text layers. TRL has one processor for both models, so in the step they share one.
"""

import argparse
import json
import runpy
import sys
import tempfile
from pathlib import Path

import step
import trl
from datasets import Dataset, Image
from harness import CUDA, DEVICE, medians, one_gpu, report, save
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor, ProcessorMixin

import gkd_plus
from gkd_plus.metrics.text import COMPARISONS
from gkd_plus.report.scores import score_of

TEACHER = "HuggingFaceTB/SmolVLM-256M-Instruct"
SHAPES = Path(__file__).parents[1] / "recipes/data/write_shapes.py"


def processor_for(side: int) -> ProcessorMixin:
    settings = {
        "do_image_splitting": False,
        "size": {"longest_edge": side},
        "max_image_size": {"longest_edge": side},
        "image_seq_len": (side // 64) ** 2,
    }
    return AutoProcessor.from_pretrained(TEACHER, **settings)


def prepare(folder: Path, side: int) -> None:
    runpy.run_path(str(SHAPES))["write"](folder)
    processor = processor_for(side)
    teacher = AutoModelForImageTextToText.from_pretrained(TEACHER, dtype=step.DTYPE)
    for name, model in {"teacher": teacher, "student": gkd_plus.shrink_model(teacher, 15)}.items():
        for part in (model, processor):
            part.save_pretrained(folder / name)


def run_case(args: argparse.Namespace) -> None:
    library, lines = (
        {"trl": trl, "gkd_plus": gkd_plus}[args.case],
        (args.folder / "train.jsonl").read_text().splitlines(),
    )
    rows = [
        {"prompt": [{"role": "user", "content": row["question"]}], "image": str(args.folder / row["image"])}
        for row in map(json.loads, lines[: args.batch * args.steps])
    ]
    options = {"use_cpu": not CUDA, "bf16": CUDA, "activation_checkpointing": False, "report_to": "none"}
    options |= {"per_device_train_batch_size": args.batch, "max_steps": args.steps, "save_strategy": "no"}
    options |= {
        "max_completion_length": args.new_tokens,
        "logging_steps": 1,
        "model_init_kwargs": {"dtype": step.DTYPE},
    }
    trainer = library.DistillationTrainer(
        str(args.folder / "student"),
        str(args.folder / "teacher"),
        library.DistillationConfig(str(args.folder / args.case), **options),
        Dataset.from_list(rows).cast_column("image", Image()),
        peft_config=LoraConfig(r=16, target_modules=r".*text_model.*_proj", task_type="CAUSAL_LM"),
    )
    report(step.time_steps(trainer, args.steps))


def score(name: str, side: int, file: Path) -> None:
    """Of greedy answers from plain transformers, on pictures of `side` pixels."""
    processor = processor_for(side)
    model, values = AutoModelForImageTextToText.from_pretrained(name, dtype=step.DTYPE).to(DEVICE), []
    for row in map(json.loads, file.read_text().splitlines()):
        parts = [{"type": "image", "path": str(file.parent / row["image"])}, {"type": "text", "text": row["question"]}]
        turns = [{"role": "user", "content": parts}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(turns, **options).to(DEVICE)
        answer = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        values.append(COMPARISONS["token_f1"](processor.decode(answer, skip_special_tokens=True), row["answer"]))
    print(f"{name} at {side} pixels: {score_of(values)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"side": 256, "batch": 4, "new_tokens": 32, "steps": 2, "repeats": 1}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--case", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--score", nargs="+", metavar="MODEL")
    parser.add_argument("--rows", type=Path, default="runs/shapes/test.jsonl", help="for --score")
    given = parser.parse_args()
    if given.score:
        for each in given.score:
            score(each, given.side, given.rows)
    elif given.case:
        run_case(given)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            one_gpu()
            prepare(Path(scratch), given.side)
            sys.argv += ["--folder", scratch]
            save("vision", medians(["trl", "gkd_plus"], given.repeats))
