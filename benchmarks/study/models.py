"""Tiny teachers and students' bases. Each is trained from scratch once, and kept in `runs/study`."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, get_linear_schedule_with_warmup

from .tasks import DIGITS, LETTERS, Task, symbols_of, written

CACHE = Path(__file__).parents[2] / "runs/study"
END_OF_TURN, END_OF_TEXT = "<|end|>", "<|endoftext|>"
SPECIAL = ["<|pad|>", END_OF_TURN, END_OF_TEXT, "<|user|>", "<|assistant|>"]
STOP_IDS = [SPECIAL.index(END_OF_TURN), SPECIAL.index(END_OF_TEXT)]
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ROWS_A_STEP = 64


@dataclass(frozen=True)
class Kind:
    layers: int = 2
    width: int = 48
    steps: int = 200
    knows_task: bool = False  # A base has only learned to repeat the prompt, which has the form of an answer.
    stop: str = END_OF_TURN
    merges: bool = True  # Whether a symbol and its comma are one token.


KINDS = {
    "teacher": Kind(layers=3, width=96, steps=1500, knows_task=True),
    "base": Kind(),
    "other-stop": Kind(stop=END_OF_TEXT),
    "other-tokenizer": Kind(merges=False),
}


def _tokenizer(kind: Kind) -> PreTrainedTokenizerFast:
    merges = [(symbol, ",") for symbol in DIGITS + LETTERS] if kind.merges else []
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=TEMPLATE, pad_token=SPECIAL[0], eos_token=kind.stop
    )


def _batch(task: Task, kind: Kind, tokenizer: PreTrainedTokenizerFast, step: int) -> dict[str, torch.Tensor]:
    rng, texts = random.Random(step), []
    for prompt in task.prompts("train", ROWS_A_STEP, seed=-1 - step):
        answer = task.answer(symbols_of(prompt), rng) if kind.knows_task else symbols_of(prompt)
        texts.append(f"<|user|>{prompt}{END_OF_TURN}<|assistant|>{written(answer)}{kind.stop}")
    ids = tokenizer(texts, padding=True, return_tensors="pt")["input_ids"]
    starts = ids == SPECIAL.index("<|assistant|>")
    is_answer = starts.cumsum(1).bool() & ~starts & (ids != tokenizer.pad_token_id)
    return {"input_ids": ids, "labels": ids.masked_fill(~is_answer, -100)}


def folder_of(task: Task, name: str) -> str:
    """Trains the model unless it is there."""
    folder, kind = CACHE / task.name / name, KINDS[name]
    if folder.exists():
        return str(folder)
    tokenizer = _tokenizer(kind)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=kind.width,
        intermediate_size=3 * kind.width,
        num_hidden_layers=kind.layers,
        num_attention_heads=4,
        max_position_embeddings=128,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, kind.steps // 20, kind.steps)
    for step in range(kind.steps):
        model(**_batch(task, kind, tokenizer, step), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    unfinished = folder.with_suffix(".unfinished")
    model.save_pretrained(unfinished)
    tokenizer.save_pretrained(unfinished)
    return str(unfinished.rename(folder))
