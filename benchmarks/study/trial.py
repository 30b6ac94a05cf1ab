"""One run of one method, for a fixed wall time."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback

import gkd_plus

from . import candidates, scoring
from .methods import Method, Options
from .models import folder_of
from .tasks import Task

SECONDS = 20.0
POINTS = 5  # At which the student is scored.
TRAINING_PROMPTS, ROWS_A_STEP = 2048, 32
WARMUP = 0.05  # Of the time that is left for training.
SHARED = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "report_to": "none",
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
    "per_device_train_batch_size": ROWS_A_STEP,
    "max_steps": 100_000,
    "lr_scheduler_type": "constant",
    "model_init_kwargs": {"dtype": "float32"},
}


class Clock(TrainerCallback):
    """Ends the run when its time is spent, and lets the learning rate fall with the time. It stops during scoring."""

    def __init__(self, spent: float, score: Callable[[], float], schedule: Callable[[float], None]) -> None:
        self.before = self.spent = spent
        self.score, self.schedule, self.since = score, schedule, 0.0
        self.curve: list[tuple[float, float]] = []

    @property
    def progress(self) -> float:
        return (self.spent - self.before) / (SECONDS - self.before)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.schedule(0.0)
        self.since = time.perf_counter()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any, **kwargs: Any) -> None:
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * min(self.progress / WARMUP, (1 - self.progress) / (1 - WARMUP))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.spent += time.perf_counter() - self.since
        if self.spent >= SECONDS * (len(self.curve) + 1) / POINTS:
            self.curve.append((round(self.spent, 2), round(self.score(), 4)))
        control.should_training_stop = self.spent >= SECONDS
        self.schedule(self.progress)
        self.since = time.perf_counter()


def loaded(task: Task, name: str) -> tuple[Any, Any]:
    folder = folder_of(task, name)
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def _rows(task: Task, method: Method, seed: int) -> tuple[list[dict[str, str]], float]:
    """And the seconds that the teacher took to write their answers."""
    prompts = task.prompts("train", TRAINING_PROMPTS, seed)
    if not method.needs_text:
        return [{"question": prompt} for prompt in prompts], 0.0
    teacher, start = loaded(task, "teacher"), time.perf_counter()
    answers = scoring.answers(*teacher, task, prompts)
    rows = [{"question": prompt, "answer": answer} for prompt, answer in zip(prompts, answers, strict=True)]
    return rows, time.perf_counter() - start


def _trainer(task: Task, method: Method, options: Options, rows: list[dict[str, str]], room: int) -> Trainer:
    student, teacher = folder_of(task, method.student), folder_of(task, "teacher")
    if method.trainer == "sft":
        return gkd_plus.SFTTrainer(student, args=gkd_plus.SFTConfig(**options), train_dataset=Dataset.from_list(rows))
    options["teacher_model_init_kwargs"] = {"dtype": "float32"}
    if method.trainer == "trl":
        prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows])
        config = trl.DistillationConfig(**options, max_completion_length=room)
        return trl.DistillationTrainer(model=student, teacher_model=teacher, args=config, train_dataset=prompts)

    def is_right(completions: list[str], question: list[str], **kwargs: Any) -> list[float]:
        return [float(task.is_right(*pair)) for pair in zip(question, completions, strict=True)]

    gated = options.pop("gated", None)
    config = gkd_plus.GKDConfig(
        **options, max_new_tokens=room, reward_funcs=[is_right] if "num_generations" in options else None
    )
    trainer = gkd_plus.GKDTrainer(student, teacher, config, train_dataset=rows)
    if gated is not None:
        step = trainer.distillation_step
        step.rollout, step.terms = candidates.Checked(step.rollout, task, trainer), [candidates.Gated(gated)]
    return trainer


def run(task: Task, method: Method, setting: Options, split: str, seed: int) -> dict[str, Any]:
    rows, spent = _rows(task, method, seed)
    tokenizer = AutoTokenizer.from_pretrained(folder_of(task, method.student))
    room = scoring.room_for(task, tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        options = SHARED | method.options | setting | {"output_dir": folder, "seed": seed}
        trainer = _trainer(task, method, options, rows, room)
        clock = Clock(
            spent,
            score=lambda: scoring.score(trainer.model, tokenizer, task, split, seed),
            schedule=lambda progress: method.schedule and method.schedule(trainer, progress, room),
        )
        trainer.add_callback(clock)
        trainer.train()
    return {"steps": trainer.state.global_step, "curve": clock.curve}
