"""A model as it runs when it is served, and the runtime of transformers."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.batching.padding import padded_with_mask
from ..data.messages import Message
from ..generation.settings import Ids

TIMED_TOKENS = 32
_ROWS_AT_ONCE = 32


class Runtime(Protocol):
    name: str

    def answers(self, prompts: Ids, room: int) -> Ids:
        """Greedy, each up to and with the first token that the model itself stops on."""

    def token_ids(self, text: str) -> list[int]:
        """With nothing added."""

    def prompt_ids(self, turns: Sequence[Message]) -> list[int]:
        """What the model reads for a chat request."""

    def tokens_a_second(self, prompt: list[int]) -> float:
        """For one request at a time, without reading its prompt."""

    def size(self) -> tuple[int, int]:
        """The number of weights, and the bytes that hold them."""


@dataclass
class Transformers:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    weight_bytes: int | None = None  # If they are not those of the loaded weights.
    name: str = "transformers"

    def __post_init__(self) -> None:
        self.model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")

    def _generate(self, prompts: Ids, **lengths: int) -> Ids:
        ids, mask = (each.to(self.model.device) for each in padded_with_mask(prompts, 0, left=True))
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True, "pad_token_id": 0}
        return self.model.generate(input_ids=ids, attention_mask=mask, **greedy, **lengths)[:, ids.shape[1] :].tolist()  # type: ignore[no-any-return]

    def answers(self, prompts: Ids, room: int) -> Ids:
        stops = torch.tensor(self.model.generation_config.eos_token_id or []).flatten().tolist()
        batches = (prompts[start : start + _ROWS_AT_ONCE] for start in range(0, len(prompts), _ROWS_AT_ONCE))
        written = (ids for batch in batches for ids in self._generate(batch, max_new_tokens=room))
        return [ids[: next((i + 1 for i, token in enumerate(ids) if token in stops), room)] for ids in written]

    def token_ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def prompt_ids(self, turns: Sequence[Message]) -> list[int]:
        return self.token_ids(self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))

    def tokens_a_second(self, prompt: list[int]) -> float:
        def seconds(count: int) -> float:
            start = time.perf_counter()
            self._generate([prompt], min_new_tokens=count, max_new_tokens=count)
            return time.perf_counter() - start

        first = min(seconds(1), seconds(1))
        return TIMED_TOKENS / max(1e-6, seconds(TIMED_TOKENS + 1) - first)

    def size(self) -> tuple[int, int]:
        """Of a compressed model, only once it has run and its weights are unpacked."""
        weights = [each for name, each in self.model.named_parameters() if name.endswith(("weight", "bias"))]
        return sum(each.numel() for each in weights), self.weight_bytes or sum(each.nbytes for each in weights)
