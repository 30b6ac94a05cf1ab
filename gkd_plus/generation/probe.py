"""Compares a loop that decodes with a cache against one call without any."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..data.batching.padding import pad
from ..models.fast.first_use import described, limit_for, mismatch
from .decoding import CausalDecoding

PROMPTS = [[3 + i * i % 11 for i in range(length)] for length in (2, 9, 40)]
# From the prompts as they were read, and their rows' next tokens. It gives the tokens that it went on with, as
# `[rows, steps]`, and the logits after each.
Loop = Callable[[CausalDecoding, Tensor], tuple[Tensor, Tensor]]


def fault_in(loop: Loop, model: PreTrainedModel, device: torch.device) -> str | None:
    try:
        read = CausalDecoding(model, PROMPTS, device, share_prefix=False)
        tokens, found = loop(read, torch.tensor([5, 6, 7], device=device))
        whole = [prompt + new for prompt, new in zip(PROMPTS, tokens.tolist(), strict=True)]
        logits = model(input_ids=pad(whole, 0).to(device), use_cache=False).logits
    except Exception as error:
        model(input_ids=pad(PROMPTS[:1], 0).to(device), use_cache=False)  # A whole pass puts a sharded model in order.
        return described(error)
    expected = torch.stack([own[len(old) : len(row)] for own, old, row in zip(logits, PROMPTS, whole, strict=True)])
    return mismatch("logits", found, expected, limit_for(model, expected))


def plain_loop(read: CausalDecoding, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """It turns the rows round, and so shows a state that does not move with its row."""
    config = read.model.config.get_text_config()  # MiniMax-M3 has these two.
    if hasattr(config, "index_block_size") and "indexed_attention" in (config.layer_types or ()):
        raise NotImplementedError("its blocks of sparse attention count the padding")  # Only far beyond these prompts.
    backwards = torch.arange(len(tokens), device=tokens.device).flip(0)
    read.step(tokens, idle=False)
    first = read.logits
    read.keep(backwards)
    read.step(tokens[backwards], idle=False)
    return torch.stack([tokens, tokens], 1), torch.stack([first, read.logits.flip(0)], 1)
