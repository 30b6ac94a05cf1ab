"""`gkd-plus init`: a short recipe for this machine, these two models and this file."""

import json
import math
import re
import shlex
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig

from ..config.encoders import encoder_of
from ..config.plan import Plan
from ..config.teacher_entries import read_entries
from ..core._compat import use_one_gpu
from ..core.terminal import printable
from ..data.findings import UNTEMPLATED
from ..data.formats import unpack
from ..data.prepare import tokenized
from ..data.sources import has_splits, load_source
from ..data.summary import STREAM_ROWS, Summary, summarized
from ..losses.functional import IGNORE
from ..metrics.text import final_number, valid_json
from ..models.loading.compatibility import describe
from ..trainers.gkd import GKDConfig
from ..trainers.seq2seq import Seq2SeqGKDConfig
from ..wiring.planning import make_plan
from .machine import Fit, Machine, fit
from .memory import measure
from .shipped import copy_shipped

Line = tuple[str, object, str]  # A key, its value, and why.
_RANK, _MOST_HELD_OUT = 16, 100


@dataclass(frozen=True)
class Data:
    """What some evenly spaced rows of the file show."""

    rows: int
    has_test_split: bool
    columns: dict[str, str] | None
    prompt_tokens: list[int]
    answer_tokens: list[int]  # Of the rows that have an answer.
    answers: list[str]
    summary: Summary

    @property
    def all_answered(self) -> bool:
        return len(self.answers) == len(self.prompt_tokens)


def init(
    student: str, teacher: str, source: str, output: Path, columns: str | None, machine: Machine | None = None
) -> None:
    if output.exists():
        raise ValueError(f"{output} exists already. Choose another file with `--output`.")
    machine = machine or Machine.here()
    seq2seq = describe(student, None).config.is_encoder_decoder
    config: type = Seq2SeqGKDConfig if seq2seq else GKDConfig
    args = config(
        _free_folder(output.stem), use_cpu=True, bf16=False, lmbda=1.0, max_new_tokens=1, dataset_columns=columns
    )
    use_one_gpu(args)
    plan = make_plan(args, student, read_entries(args, teacher), seq2seq=seq2seq)
    data = _look_at(plan, source)
    for message in data.summary.findings.messages("train"):
        print(printable(message))

    length_lines, length = _lengths(plan, data, machine)
    dtype = "bfloat16" if machine.has_bf16 else "float32"
    lora = LoraConfig(
        r=_RANK, target_modules="all-linear", modules_to_save=["lm_head"] if plan.must_learn_to_stop else None
    )
    teachers = plan.sources[0].info
    assert teachers is not None
    loading = {"dtype": getattr(torch, dtype)}
    place = fit(machine, measure(plan.student.config, loading, lora), measure(teachers.config, loading), length)
    names: list[Line] = [("model_name_or_path", student, ""), ("teacher_model_name_or_path", teacher, "")]
    names += [("dataset_name", source, ""), ("output_dir", args.output_dir, "")]
    if data.columns:
        names.append(("dataset_columns", data.columns, "" if columns else "So that the prompts get the chat template."))
    sections = [names, _method(plan, data) + length_lines, _training(data, machine, place, dtype), _evaluation(data)]
    output.parent.mkdir(parents=True, exist_ok=True)
    text = "\n\n".join("\n".join(map(_yaml, lines)) for lines in sections)
    output.write_text(
        f"# For {machine}. It needs about {place.gib:.1f} GiB of that, and activations.\n{text}\n", encoding="utf-8"
    )

    if not place.fits:
        print(f"Warning: this needs about {place.gib:.0f} GiB, which may not fit on {machine}. Try a smaller teacher.")
    command = _command("seq2seq" if seq2seq else "gkd", output, machine, place)
    print(printable(f"Wrote {output}. Train with:\n\n  {command}"))


def _free_folder(name: str) -> str:
    """One that exists may hold the student, or another recipe's run."""
    folders = chain([f"runs/{name}"], (f"runs/{name}-{number}" for number in count(2)))
    return next(folder for folder in folders if not any(Path(folder).glob("*")))


def _look_at(plan: Plan, source: str) -> Data:
    whole = load_source(source, "train")
    if not isinstance(whole, Dataset):
        raise ValueError(f"{source} has no split `train`. Give one of its files instead.")
    some = whole.select(range(0, len(whole), math.ceil(len(whole) / STREAM_ROWS))) if len(whole) else whole
    rows = tokenized(some, encoder_of(plan, training=False), "train")
    summary = summarized(rows, "train")
    summary.refuse_if_empty(encoder_of(plan, training=False).budget.prompt_room())
    if summary.findings.counts[UNTEMPLATED] == len(rows) and not plan.args.dataset_columns:
        answered = all("completion" in unpack(row) for row in some)
        plan.args.dataset_columns = {"question": "prompt"} | ({"answer": "completion"} if answered else {})
        rows = tokenized(some, encoder_of(plan, training=False), "train")
        summary = summarized(rows, "train")
    prompts, answers = [], []
    for row in rows.select_columns(["prompt_ids", "labels"]):
        if row["prompt_ids"]:
            prompts.append(len(row["prompt_ids"]))
            answers.append([label for label in row["labels"] if label != IGNORE])
    answers = list(filter(None, answers))
    texts = [plan.student.tokenizer.decode(answer, skip_special_tokens=True).strip() for answer in answers]
    has_test_split = has_splits(source) and load_source(source, "test") is not None
    columns = plan.args.dataset_columns if isinstance(plan.args.dataset_columns, dict) else None
    return Data(len(whole), has_test_split, columns, prompts, list(map(len, answers)), texts, summary)


def _method(plan: Plan, data: Data) -> list[Line]:
    lines: list[Line] = [("cold_start", 0.5, "The first half of the steps only fine-tunes.")]
    if not data.all_answered:
        lines.append(("seq_kd", True, "Not every row has an answer, so the teacher writes the text for that."))
    lines += [("lmbda", 1.0, "Then the student learns on its own samples,"), ("beta", 1.0, "by reverse KL.")]
    head: Line = ("lora_modules_to_save", ["lm_head"], "The student has yet to learn to end its turn.")
    return lines + [head] * plan.must_learn_to_stop


def _rounded_up(value: float, multiple: int) -> int:
    return multiple * math.ceil(value / multiple)


def _lengths(plan: Plan, data: Data, machine: Machine) -> tuple[list[Line], int]:
    """The options, and the most tokens in a row."""
    new, why = (64 if machine.kind == "cpu" else 256), "Raise it if the teacher's answers are longer."
    if data.answers:  # A model is often wordier than a data set.
        new = _rounded_up(1.25 * max(data.answer_tokens), 32)
        why = "Room for the longest answer."
    new, prompt = min(new, plan.positions or new), _rounded_up(max(data.prompt_tokens), 32)
    return [("max_new_tokens", new, why)], prompt + max(new, *data.answer_tokens, 0)


def _training(data: Data, machine: Machine, place: Fit, dtype: str) -> list[Line]:
    steps = math.ceil(data.rows / (place.rows * machine.count))
    epochs = min(4, math.ceil(24 / steps))
    lines: list[Line] = [("use_peft", True, "LoRA."), ("lora_r", _RANK, ""), ("lora_target_modules", "all-linear", "")]
    lines.append(("learning_rate", 1e-3 if steps <= 100 else 2e-4, "It falls to 0 by the end."))
    lines.append(("num_train_epochs", epochs, f"About {steps * epochs:,} steps. `max_steps` makes a shorter trial."))
    lines.append(("per_device_train_batch_size", place.rows, "The rows of a step."))
    lines.append(("micro_batch_tokens", "auto", "They are split into as few micro-batches as fit."))
    lines.append(("activation_checkpointing", place.checkpointing, "It saves memory, and costs time."))
    lines += [
        ("dtype", dtype, "" if machine.has_bf16 else "This machine may be slow in bfloat16."),
        ("bf16", machine.has_bf16, ""),
    ]
    lines.append(("teacher_model_init_kwargs", {"dtype": dtype}, ""))
    lines += [(key, value, "The teacher does not fit beside the student.") for key, value in place.options.items()]
    return [*lines, ("logging_steps", max(1, steps * epochs // 100), "")]


def _evaluation(data: Data) -> list[Line]:
    export: Line = ("save_merged_model", True, "So that plain transformers loads OUTPUT_DIR/merged.")
    if data.rows < 10 and not data.has_test_split:
        return [export]
    metric, why = "token_f1", "Words in common with the answer. `file.py:function` names a metric of your own."
    if not data.answers:
        why = "Words in common with the teacher's answer. `file.py:function` names a metric of your own."
    elif np.mean([final_number(answer) is not None for answer in data.answers]) > 0.9:
        metric, why = "answer_match", "Whether the final number is right."
    metrics = [metric]
    if data.answers and np.mean(list(map(valid_json, data.answers))) > 0.9:
        metrics, why = ["valid_json", metric], "Whether it parses, and its words in common with the answer."
    lines: list[Line] = [("max_eval_samples", _MOST_HELD_OUT, "Of the data set's `test` split.")]
    if not data.has_test_split:
        held_out = min(_MOST_HELD_OUT, math.ceil(data.rows / 10))
        lines = [("test_split_size", float(f"{held_out / data.rows:.2g}"), f"About {held_out} rows are held out.")]
    return [*lines, ("eval_metrics", metrics, why), export]


def _yaml(line: Line) -> str:
    key, value, why = line
    is_plain = isinstance(value, str) and re.fullmatch(r"[A-Za-z_/][\w./-]*", value) and len(value) > 5
    text = value if is_plain else json.dumps(value, ensure_ascii=False)  # JSON is YAML, and keeps any text as text.
    return f"{key}: {text}  # {why}" if why else f"{key}: {text}"


def _command(job: str, recipe: Path, machine: Machine, place: Fit) -> str:
    if place.launcher is None:
        return shlex.join(["gkd-plus", job, "--config", str(recipe)])
    config = Path("accelerate_configs", f"{place.launcher}.yaml")
    copy_shipped([config], recipe.parent)
    launch = ["accelerate", "launch", "--config_file", str(recipe.parent / config)]
    launch += ["--num_processes", str(machine.count)]
    return shlex.join([*launch, "-m", "gkd_plus", job, "--config", str(recipe)])
