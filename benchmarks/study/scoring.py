"""Every model of the study writes and is scored by this same code."""

import statistics

from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from gkd_plus.generation.sampling import sample
from gkd_plus.generation.settings import Sampling
from gkd_plus.models.replica import replica

from .models import STOP_IDS
from .tasks import Task, written

PROMPTS = 1000


def room_for(task: Task, tokenizer: PreTrainedTokenizerBase) -> int:
    """The tokens of a right answer with its stop token, and two more."""
    return len(tokenizer.encode(written([task.symbols[0]] * task.length))) + 3


def answers(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, task: Task, prompts: list[str]) -> list[str]:
    """An answer that does not stop keeps its last token, and is too long to be right."""
    turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    config = GenerationConfig(max_new_tokens=room_for(task, tokenizer), eos_token_id=STOP_IDS)
    sampling = Sampling(config, model.device, batch_size=500).at_temperature(task.temperature)
    drawn = sample(replica(model), ids, sampling, seed=0)
    return tokenizer.batch_decode([each[:-1] if each[-1] in STOP_IDS else each for each in drawn])


def score(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, task: Task, split: str, seed: int) -> float:
    """Each seed has its own prompts, so the spread over seeds includes that of the prompts."""
    prompts = task.prompts(split, PROMPTS, seed)
    found = answers(model, tokenizer, task, prompts * task.samples)
    return statistics.fmean(task.score(prompt, found[i :: len(prompts)]) for i, prompt in enumerate(prompts))
