"""Where methods meet: a task with its models and its time. All models of one ground are scored by the same code."""

import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from peft import LoraConfig
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from gkd_plus.generation.sampling import sample
from gkd_plus.generation.settings import Sampling
from gkd_plus.metrics.text import COMPARISONS
from gkd_plus.models.replica import replica

from .. import tasks as real_tasks
from .models import STOP_IDS, folder_of
from .tasks import TASKS, Task, written


@dataclass(frozen=True)
class Writer:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    system_prompt: str | None = None

    def answers(self, prompts: list[str], room: int, stop_ids: list[int], temperature: float, batch: int) -> list[str]:
        """An answer that does not stop keeps its last token."""
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        turns = [[*system, {"role": "user", "content": prompt}] for prompt in prompts]
        ids = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        config = GenerationConfig(max_new_tokens=room, eos_token_id=stop_ids)
        sampling = Sampling(config, self.model.device, batch_size=batch).at_temperature(temperature)
        drawn = sample(replica(self.model), ids, sampling, seed=0)
        return self.tokenizer.batch_decode([each[:-1] if each[-1] in stop_ids else each for each in drawn])


@dataclass(frozen=True)
class Tiny:
    """Models that were trained from scratch on a generated task. All of a student's weights are trained."""

    task: Task

    seconds, points, seeds, rows_a_step = 20.0, 5, range(5), 32
    prompt_seeds, teachers_prompt = seeds, None
    # The rows are short and equally long, so one padded attention call is quicker than one for each row.
    our_options = {"padding_free": False}

    def model(self, name: str) -> str:
        return folder_of(self.task, name)

    def adapter(self) -> None:
        return None

    def room(self, tokenizer: PreTrainedTokenizerBase) -> int:
        """The tokens of a right answer with its stop token, and two more."""
        return len(tokenizer.encode(written([self.task.symbols[0]] * self.task.length))) + 3

    def training_prompts(self, seed: int) -> list[str]:
        return self.task.prompts("train", 2048, seed)

    def answers(self, writer: Writer, prompts: list[str], sampled: bool = False) -> list[str]:
        temperature = 1.0 if sampled else self.task.temperature
        return writer.answers(prompts, self.room(writer.tokenizer), STOP_IDS, temperature, batch=500)

    def score(self, writer: Writer, split: str, seed: int) -> float:
        """Each seed has its own prompts, so the spread over seeds includes that of the prompts."""
        prompts = self.task.prompts(split, 1000, seed)
        found = self.answers(writer, prompts * self.task.samples)
        return statistics.fmean(self.task.score(prompt, found[i :: len(prompts)]) for i, prompt in enumerate(prompts))


@dataclass(frozen=True)
class Real:
    """Pretrained models, and a LoRA student."""

    name: str
    has_prompted_teacher: bool

    seconds, points, seeds, rows_a_step = 90.0, 1, range(3), 8
    prompt_seeds = range(1)  # Every seed is scored on the same prompts.
    our_options = dict[str, Any]()
    MODELS = {
        "teacher": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "base": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "other-tokenizer": "distilbert/distilgpt2",
    }

    @cached_property
    def task(self) -> real_tasks.Task:
        return real_tasks.TASKS[self.name](None)

    @property
    def teachers_prompt(self) -> str | None:
        return self.task.system_prompt if self.has_prompted_teacher else None

    def model(self, name: str) -> str:
        return self.MODELS[name]

    def adapter(self) -> LoraConfig:
        return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")

    def room(self, tokenizer: PreTrainedTokenizerBase) -> int:
        return self.task.new_tokens

    def training_prompts(self, seed: int) -> list[str]:
        return [row["question"] for row in self.task.splits["train"]]

    def answers(self, writer: Writer, prompts: list[str], sampled: bool = False) -> list[str]:
        """With ample room, so that a wordy base can finish."""
        stop_ids = [writer.tokenizer.eos_token_id]
        return writer.answers(prompts, 5 * self.task.new_tokens, stop_ids, float(sampled), batch=128)

    def score(self, writer: Writer, split: str, seed: int) -> float:
        rows = self.task.splits[split]
        found = self.answers(writer, [row["question"] for row in rows])
        compare = COMPARISONS[self.task.metric]
        return statistics.fmean(compare(text, row["answer"]) for text, row in zip(found, rows, strict=True))


Ground = Tiny | Real
GROUNDS: dict[str, Ground] = {name: Tiny(task) for name, task in TASKS.items()}
GROUNDS |= {"sums": Real("sums", has_prompted_teacher=True), "fields": Real("fields", has_prompted_teacher=False)}
