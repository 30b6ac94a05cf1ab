"""Random models of real shapes and made-up rows, so that the benchmarks run with no network."""

import random
import string
from pathlib import Path

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer

FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# All get the larger of Qwen2.5's two head widths, since TRL refuses a pair whose heads differ.
SHAPES = {
    "qwen2.5-0.5b": (896, 4864, 24, 14, 2),
    "qwen2.5-1.5b": (1536, 8960, 28, 12, 2),
    "qwen2.5-7b": (3584, 18944, 28, 28, 4),
    "qwen2.5-72b": (8192, 29568, 80, 64, 8),
    "small": (256, 1024, 4, 4, 2),
    "medium": (768, 3072, 12, 12, 4),
}
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)


def config(name: str) -> Qwen2Config:
    shape = dict(zip(FIELDS, SHAPES[name], strict=True))
    vocab = 152064 if name.startswith("qwen") else 16384
    return Qwen2Config(vocab_size=vocab, tie_word_embeddings=shape["hidden_size"] < 2048, eos_token_id=2, **shape)


def write_model(name: str, folder: Path, seed: int, dtype: str, device: str) -> str:
    """Saves the model with a tokenizer, and returns its path."""
    torch.manual_seed(seed)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config(name), dtype=dtype)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def tokenizer() -> Qwen2Tokenizer:
    """It has one token for each byte."""
    vocab = {token: index for index, token in enumerate([*_SPECIAL, *sorted(ByteLevel.alphabet())])}
    special = {"pad_token": _SPECIAL[0], "eos_token": _SPECIAL[2], "extra_special_tokens": _SPECIAL}
    return Qwen2Tokenizer(vocab=vocab, merges=[], chat_template=_TEMPLATE, **special)


def pairs(count: int) -> list[dict[str, str]]:
    """Questions of 30 to 110 tokens and answers of 40 to 200, about the lengths of GSM8K's."""
    draw = random.Random(0)
    spans = {"question": (30, 110), "answer": (40, 200)}
    return [
        {key: "".join(draw.choices(string.ascii_lowercase, k=draw.randint(*span))) for key, span in spans.items()}
        for _ in range(count)
    ]
