"""How completions are to be sampled."""

import copy
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..types import to_device

Ids = list[list[int]]
OwnSampler = Callable[..., tuple[Tensor, Tensor, Tensor]]  # As TRL's `generate_on_policy_outputs`.
FILTERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}  # Each with the value that turns it off.
GPU_TOKENS_PER_READ = 8  # A read makes the host wait for a GPU. A row that has stopped runs on until the next one.
# What the fast loop understands. Any other setting is left to `generate`.
_PLAIN = {
    "do_sample",
    "temperature",
    "max_new_tokens",
    "eos_token_id",
    "pad_token_id",
    "use_cache",
    "forced_bos_token_id",
    "transformers_version",
    *FILTERS,
}


@dataclass(frozen=True)
class Sampling:
    config: GenerationConfig
    device: torch.device
    batch_size: int = 64
    vocab: int | None = None  # No id from here on is drawn, nor any that is `banned`.
    banned: tuple[int, ...] = ()
    max_length: int | None = None  # Of a causal prompt and its completion together.
    custom: OwnSampler | None = None
    tokens_per_read: int | None = None  # How often to look for finished rows. Default: as suits the device.
    own_options: tuple[tuple[str, object], ...] = ()  # An encoder-decoder's, which a cache of samples must match.

    @property
    def stop_ids(self) -> set[int]:
        eos = self.config.eos_token_id
        return {eos} if isinstance(eos, int) else set(eos or ())

    @property
    def extra_settings(self) -> list[str]:
        """The names of the settings that go beyond the fast loop."""
        return [name for name in self.config.to_diff_dict() if name not in _PLAIN]

    def at_temperature(self, temperature: float) -> "Sampling":
        config = copy.deepcopy(self.config)
        config.do_sample, config.temperature = temperature > 0, temperature or None
        return replace(self, config=config)

    def room(self, prompt: list[int]) -> int:
        return max(1, min(self.config.max_new_tokens, (self.max_length or 1 << 30) - len(prompt)))

    def restrict(self, logits: Tensor) -> Tensor:
        if self.vocab is not None:
            logits[:, self.vocab :] = -math.inf
        if banned := [i for i in self.banned if i < logits.shape[1]]:
            logits.index_fill_(1, to_device(banned, logits.device), -math.inf)
        return logits

    def until_stop(self, ids: list[int]) -> list[int]:
        stop_ids = self.stop_ids
        return ids[: next((i + 1 for i, token in enumerate(ids) if token in stop_ids), len(ids))]


def derived_seed(*parts: int | str) -> int:
    return random.Random(repr(parts)).getrandbits(62)
