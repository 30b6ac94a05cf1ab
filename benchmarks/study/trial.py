"""One run of one method, for a fixed wall time."""

import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase, Trainer, TrainerCallback

import gkd_plus
from gkd_plus.data.encode.chat import PLAIN_TEMPLATE
from gkd_plus.teachers.cache.reader import splits_of
from gkd_plus.teachers.cache.writer import CacheWriter

from .grounds import Ground, Writer
from .methods import Method, Options
from .tasks import Task

WARMUP = 0.05  # Of the time that is left for training.
SHARED = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "report_to": "none",
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
    "max_steps": 100_000,
    "lr_scheduler_type": "constant",
    "model_init_kwargs": {"dtype": "float32"},
    "teacher_model_init_kwargs": {"dtype": "float32"},
}


class Clock(TrainerCallback):
    """Makes the learning rate, a cold start and the run's end follow the time, not the steps. Scoring is not timed."""

    def __init__(self, ground: Ground, spent: float, score: Callable[[], float]) -> None:
        self.seconds, self.points = ground.seconds, ground.points
        self.before = self.spent = spent
        self.score, self.since = score, 0.0
        self.curve: list[tuple[float, float]] = []
        self.cold_steps = 0

    @property
    def progress(self) -> float:
        return (self.spent - self.before) / (self.seconds - self.before)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.since = time.perf_counter()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any, **kwargs: Any) -> None:
        progress = self.progress + (time.perf_counter() - self.since) / 2 / (self.seconds - self.before)
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * max(0.0, min(progress / WARMUP, (1 - progress) / (1 - WARMUP)))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = time.perf_counter() - self.since
        self.spent += step
        nearest = self.spent + step / 2  # A run ends with the step that comes nearest to its time.
        if nearest >= self.seconds * (len(self.curve) + 1) / self.points:
            self.curve.append((round(self.spent, 2), round(self.score(), 4)))
        control.should_training_stop = nearest >= self.seconds
        if 0 < getattr(args, "cold_start", 0) <= self.progress:
            args.cold_start, self.cold_steps = 0.0, state.global_step
        self.since = time.perf_counter()


def _tokenizer(ground: Ground, name: str) -> PreTrainedTokenizerBase:
    tokenizer = AutoTokenizer.from_pretrained(ground.model(name))
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def untrained(ground: Ground, name: str) -> Writer:
    model = AutoModelForCausalLM.from_pretrained(ground.model(name), dtype="float32")
    return Writer(model, _tokenizer(ground, name), ground.teachers_prompt if name == "teacher" else None)


@cache
def _teachers_text(ground: Ground, prompts: tuple[str, ...], sampled: bool) -> tuple[list[str], float]:
    """And the seconds that it took, which every run that uses this text is charged."""
    teacher, start = untrained(ground, "teacher"), time.perf_counter()
    return ground.answers(teacher, list(prompts), sampled), time.perf_counter() - start


def _rows(ground: Ground, answered: int, sampled: bool, seed: int) -> tuple[list[dict[str, str]], float]:
    prompts = ground.training_prompts(seed)
    if not answered:
        return [{"question": prompt} for prompt in prompts], 0.0
    answers, seconds = _teachers_text(ground, tuple(prompts[:answered]), sampled)
    pairs = zip(prompts, answers, strict=False)  # An empty answer is left out, as by `gkd-plus generate`.
    return [{"question": prompt, "answer": answer} for prompt, answer in pairs if answer.strip()], seconds


def _trainer(ground: Ground, method: Method, options: Options, rows: list[dict[str, str]]) -> Trainer:
    tokenizer = _tokenizer(ground, method.student)
    parts = {"model": ground.model(method.student), "teacher_model": ground.model("teacher")}
    parts |= {"processing_class": tokenizer, "peft_config": ground.adapter()}
    if method.in_trl:
        prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows])
        config = trl.DistillationConfig(**options, max_completion_length=ground.room(tokenizer))
        return trl.DistillationTrainer(**parts, args=config, train_dataset=prompts)
    options |= {"max_new_tokens": ground.room(tokenizer), "teacher_system_prompt": ground.teachers_prompt}
    options |= ground.our_options | {"align_tokenizers": method.student == "other-tokenizer"}
    if options.keys() & {"num_generations", "reward_threshold"}:
        options["reward_funcs"] = [_reward(ground.task)]
    return gkd_plus.GKDTrainer(**parts, args=gkd_plus.GKDConfig(**options), train_dataset=rows)


def _reward(task: Task) -> Callable[..., list[float]]:
    def is_right(completions: list[str], question: list[str], **kwargs: Any) -> list[float]:
        return [float(task.is_right(*pair)) for pair in zip(question, completions, strict=True)]

    return is_right


def _write_cache(trainer: gkd_plus.GKDTrainer, folder: Path) -> float:
    """As `gkd-plus cache` does. Returns the seconds, which leave out loading and tokenizing."""
    plan, start = trainer.distillation_parts.plan, time.perf_counter()
    (reader,) = (route.reader for route in plan.teacher.routes())
    writer = CacheWriter(folder, trainer.distillation_step.teacher, reader.seen(plan), batch_size=64, seed=0)
    splits = splits_of(trainer.train_dataset, None, trainer.row_reader(), None)
    folder.mkdir()
    writer.write(splits, reader.source.info, reader.source.fingerprint())
    return time.perf_counter() - start


def run(ground: Ground, method: Method, setting: Options, split: str, seed: int) -> dict[str, Any]:
    options = SHARED | method.options | setting | {"seed": seed, "per_device_train_batch_size": ground.rows_a_step}
    rows, spent = _rows(ground, options.pop("answered", 0), options.pop("sampled", False), seed)
    with tempfile.TemporaryDirectory() as folder:
        is_cached, options["output_dir"] = options.pop("cached", False), f"{folder}/run"
        trainer = _trainer(ground, method, dict(options), rows)
        if is_cached:
            spent += _write_cache(trainer, Path(folder, "cache"))
            trainer = _trainer(ground, method, options | {"teacher_cache_dir": f"{folder}/cache"}, rows)
        student = Writer(trainer.model, _tokenizer(ground, method.student))
        clock = Clock(ground, spent, score=lambda: ground.score(student, split, seed))
        trainer.add_callback(clock)
        trainer.train()
    return {"steps": trainer.state.global_step, "cold_steps": clock.cold_steps, "curve": clock.curve}
