"""`gkd-plus init`: a short recipe for this machine, these two models and this file."""

import json
import math
import re
import shlex
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

import torch
from peft import LoraConfig

from ..config.options import listed
from ..config.plan import Plan
from ..config.teacher_entries import read_entries
from ..core._compat import use_one_gpu
from ..core.terminal import printable
from ..models.loading.compatibility import describe
from ..trainers.gkd import GKDConfig
from ..trainers.seq2seq import Seq2SeqGKDConfig
from ..wiring.planning import make_plan
from .first_recipe.data import Data, look_at
from .first_recipe.encoders import Line, encoder_lines
from .first_recipe.teacher import TeachersScore, score_teacher
from .machine import Fit, Machine, fit
from .memory import measure
from .recipes.recipe import job_of_models
from .shipped import copy_shipped

_RANK, _ENOUGH_STEPS = 16, 64
_ENOUGH_TO_CHOOSE = 100  # Rows. With fewer, none can be spared to choose a checkpoint.


@dataclass(frozen=True)
class Request:
    """The command's flags."""

    student: str
    teacher: str
    data: str
    output: Path
    dataset_columns: str | None = None
    instruction: str | None = None
    system_prompt: str | None = None
    teacher_system_prompt: str | None = None
    teacher_rows: int = 32
    source_language: str | None = None
    target_language: str | None = None

    @property
    def languages(self) -> dict[str, str]:
        return {name: code for name in ("source_language", "target_language") if (code := getattr(self, name))}


def init(request: Request, machine: Machine | None = None) -> None:
    output, machine = request.output, machine or Machine.here()
    if output.exists():
        raise ValueError(f"{output} exists already. Choose another file with `--output`.")
    job = job_of_models(request.student, request.teacher)
    if request.languages and job != "seq2seq":
        raise ValueError("`--source_language` and `--target_language` are for encoder-decoders. Leave them out.")
    if job in ("classifier", "embedding"):
        return _for_an_encoder(request, job, machine)
    dtype = "bfloat16" if machine.has_bf16 else "float32"
    plan = _plan(request, dtype)
    data = look_at(plan, request.data, request.instruction, request.system_prompt)
    for message in [*_what_was_read(data), *data.summary.findings.messages("train")]:
        print(printable(message))
    length_lines, length = _lengths(plan, data, machine)
    place = _fit(plan, machine, dtype, length)
    teachers = _teachers_score(plan, data, request.teacher_rows, place)

    trained = data.rows - (0 if data.has_test_split or data.rows < 10 else _held_out(data))
    steps = math.ceil(trained / (place.rows * machine.count))
    epochs = min(4, math.ceil(_ENOUGH_STEPS / steps))
    sections = [
        _names(request, plan, data),
        _method(plan, data, teachers) + length_lines,
        _training(steps, epochs, machine, place, dtype),
        _evaluation(data) + _checkpoints(data, steps * epochs),
    ]
    _write(output, f"For {machine}. It needs about {place.gib:.1f} GiB of that, and activations.", sections)
    if not place.fits:
        print(f"Warning: this needs about {place.gib:.0f} GiB, which may not fit on {machine}. Try a smaller teacher.")
    command = _command(job, output, machine, place.launcher)
    print(printable(f"Wrote {output}. Train with:\n\n  {command}"))


def _for_an_encoder(request: Request, job: str, machine: Machine) -> None:
    if request.instruction or request.system_prompt or request.teacher_system_prompt:
        raise ValueError("An instruction and system prompts are for language models. Leave them out.")
    columns = listed(request.dataset_columns, "dataset_columns")
    names: list[Line] = [
        ("model_name_or_path", request.student, ""),
        ("teacher_model_name_or_path", request.teacher, ""),
    ]
    names += [("dataset_name", request.data, ""), ("output_dir", _free_folder(request.output.stem), "")]
    _write(
        request.output, f"For `gkd-plus {job}`.", [names + encoder_lines(job, request.teacher, request.data, columns)]
    )
    command = _command(job, request.output, machine, "ddp" if machine.count > 1 else None)
    print(printable(f"Wrote {request.output}. Train with:\n\n  {command}"))


def _write(output: Path, title: str, sections: list[list[Line]]) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    text = "\n\n".join("\n".join(map(_yaml, lines)) for lines in sections)
    output.write_text(f"# {title}\n{text}\n", encoding="utf-8")


def _plan(request: Request, dtype: str) -> Plan:
    seq2seq = describe(request.student, None).config.is_encoder_decoder
    config: type = Seq2SeqGKDConfig if seq2seq else GKDConfig
    args = config(
        _free_folder(request.output.stem),
        use_cpu=not torch.accelerator.is_available(),
        bf16=False,
        lmbda=1.0,
        max_new_tokens=1,
        dataset_columns=request.dataset_columns,
        teacher_system_prompt=request.teacher_system_prompt,
        teacher_model_init_kwargs={"dtype": dtype} | ({"device_map": "auto"} if torch.cuda.is_available() else {}),
        **request.languages,
    )
    use_one_gpu(args)
    return make_plan(args, request.student, read_entries(args, request.teacher), seq2seq=seq2seq)


def _fit(plan: Plan, machine: Machine, dtype: str, length: int) -> Fit:
    head = ["lm_head"] if plan.must_learn_to_stop else None
    lora, teachers = LoraConfig(r=_RANK, target_modules="all-linear", modules_to_save=head), plan.sources[0].info
    assert teachers is not None
    loading = {"dtype": getattr(torch, dtype)}
    return fit(machine, measure(plan.student.config, loading, lora), measure(teachers.config, loading), length)


def _what_was_read(data: Data) -> list[str]:
    said = [f"The {name} is {data.columns[name]!r}." for name in ("question", "answer") if name in data.columns]
    return [" ".join(said)] * bool(said) + [f"The labels are: {', '.join(data.labels)}."] * bool(data.labels)


def _teachers_score(plan: Plan, data: Data, rows: int, place: Fit) -> TeachersScore | None:
    if rows < 1 or not place.fits:
        return None
    if not any(data.answers):
        print("No row has an answer, so the teacher is not scored, and the student is compared with what it writes.")
        return None
    score = score_teacher(plan, data, rows)
    print(printable(str(score)))
    return score


def _names(request: Request, plan: Plan, data: Data) -> list[Line]:
    lines: list[Line] = [
        ("model_name_or_path", request.student, ""),
        ("teacher_model_name_or_path", request.teacher, ""),
    ]
    lines += [("teacher_system_prompt", request.teacher_system_prompt, "")] if request.teacher_system_prompt else []
    lines += [(name, code, "") for name, code in request.languages.items()]
    lines += [("dataset_name", request.data, ""), ("output_dir", plan.args.output_dir, "")]
    has_fixed_text = any(name.startswith("fixed_") for name in data.columns)
    why = "Give the student the same fixed text when you serve it." if has_fixed_text else ""
    return lines + ([("dataset_columns", data.columns, why)] if data.columns else [])


def _free_folder(name: str) -> str:
    """One that exists may hold the student, or another recipe's run."""
    folders = chain([f"runs/{name}"], (f"runs/{name}-{number}" for number in count(2)))
    return next(folder for folder in folders if not any(Path(folder).glob("*")))


def _method(plan: Plan, data: Data, teachers: TeachersScore | None) -> list[Line]:
    """The file's own answers count for more, the more often the teacher is wrong."""
    head: Line = ("lora_modules_to_save", ["lm_head"], "The student has yet to learn to end its turn.")
    lines = [head] * plan.must_learn_to_stop
    if teachers is not None and data.all_answered and not teachers.is_able:
        print("So this recipe trains on the file's answers alone, and only compares the student with the teacher.")
        why = "The teacher cannot do the task, so the student learns from the file's answers alone."
        return [*lines, ("lmbda", 0.0, ""), ("ce_weight", 1.0, ""), ("distill_weight", 0.0, why)]
    lines.append(("cold_start", 0.5, "The first half of the steps only fine-tunes."))
    if not data.all_answered:
        lines.append(("seq_kd", True, "Not every row has an answer, so the teacher writes the text for that."))
    elif teachers is not None and teachers.has_own_wording and not teachers.is_often_wrong:
        # After the file's wording, the teacher would correct the student's right tokens towards its own.
        lines.append(("seq_kd", True, "On the teacher's text, since it words its answers otherwise than the file."))
    lines.append(("lmbda", 1.0, "Then the student learns on its own samples."))
    if teachers is None or not (data.all_answered and teachers.is_often_wrong):
        return [*lines, ("beta", 1.0, "Reverse KL.")]
    lines.append(
        ("reward_funcs", [teachers.metric], "The teacher is often wrong, so the file's answers check each sample.")
    )
    lines.append(("reward_threshold", 1.0, "The student fine-tunes on those that are right."))
    return [
        *lines,
        ("distill_weight", 0.1, "Small, so that the reward outweighs the teacher."),
        ("beta", 0.0, "Forward KL."),
    ]


def _rounded_up(value: float, multiple: int) -> int:
    return multiple * math.ceil(value / multiple)


def _lengths(plan: Plan, data: Data, machine: Machine) -> tuple[list[Line], int]:
    """The options, and the most tokens in a row."""
    new, why = (64 if machine.kind == "cpu" else 256), "Raise it if the teacher's answers are longer."
    if data.answers:  # A model is often wordier than a data set.
        new = _rounded_up(1.25 * max(data.answer_tokens), 32)
        why = "Room for the longest answer."
    new, prompt = min(new, plan.positions or new), _rounded_up(max(data.prompt_tokens), 32)
    plan.args.max_new_tokens = new
    return [("max_new_tokens", new, why)], prompt + max(new, *data.answer_tokens, 0)


def _training(steps: int, epochs: int, machine: Machine, place: Fit, dtype: str) -> list[Line]:
    """`steps` are those of an epoch."""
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


def _held_out(data: Data) -> int:
    """A rare label needs more rows to show, and its answers are short."""
    share = 0.2 if data.rows >= _ENOUGH_TO_CHOOSE else 0.1
    return min(1000 if data.labels else 200, max(2, math.ceil(share * data.rows)))


def _evaluation(data: Data) -> list[Line]:
    export: Line = ("save_merged_model", True, "So that plain transformers loads OUTPUT_DIR/merged.")
    if data.rows < 10 and not data.has_test_split:
        return [export]
    lines: list[Line] = [("max_eval_samples", 1000 if data.labels else 200, "Of the data set's `test` split.")]
    if not data.has_test_split:
        count = _held_out(data)
        share = float(f"{count / data.rows:.2g}")  # It survives a file that grows, but is rough for a few rows.
        lines = [
            (
                "test_split_size",
                share if count >= 100 else count,
                f"{'About ' * (count >= 100)}{count} rows are held out.",
            )
        ]
    lines.append(("eval_metrics", *data.metrics))
    lines += [("eval_group_by", data.group_by, "Each of its values gets a score.")] if data.group_by else []
    return [*lines, ("forgetting_check", True, "How far the student moves on prompts outside the task."), export]


def _checkpoints(data: Data, steps: int) -> list[Line]:
    every = min(500, math.ceil(steps / 4))
    lines: list[Line] = [("save_steps", every, ""), ("save_total_limit", 2, "")]
    if data.rows < _ENOUGH_TO_CHOOSE:
        return lines
    sees_every_label = not data.has_test_split and _held_out(data) >= 8 * len(data.labels) > 0
    metric = "macro_f1" if sees_every_label else data.metrics[0][0]
    lines += [("eval_strategy", "steps", ""), ("eval_steps", every, "")]
    lines.append(("load_best_model_at_end", True, "Half of the held-out rows choose it, and the others score it."))
    return [*lines, ("metric_for_best_model", f"sample_{metric}", "")]


def _yaml(line: Line) -> str:
    key, value, why = line
    is_plain = isinstance(value, str) and re.fullmatch(r"[A-Za-z_/][\w./-]*", value) and len(value) > 5
    text = value if is_plain else json.dumps(value, ensure_ascii=False)  # JSON is YAML, and keeps any text as text.
    return f"{key}: {text}  # {why}" if why else f"{key}: {text}"


def _command(job: str, recipe: Path, machine: Machine, launcher: str | None) -> str:
    if launcher is None:
        return shlex.join(["gkd-plus", job, "--config", str(recipe)])
    config = Path("accelerate_configs", f"{launcher}.yaml")
    copy_shipped([config], recipe.parent)
    launch = ["accelerate", "launch", "--config_file", str(recipe.parent / config)]
    launch += ["--num_processes", str(machine.count)]
    return shlex.join([*launch, "-m", "gkd_plus", job, "--config", str(recipe)])
