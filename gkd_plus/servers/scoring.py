"""What stock vLLM and SGLang servers say about a sequence of token ids."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..generation.picking import filters_of
from ..generation.settings import Sampling
from .client import Client

Ranked = list[tuple[float, int]]  # Log-probabilities with their token ids.


@dataclass(frozen=True)
class Reply:
    """For each target: its hidden state, or the log-probabilities of the `ids` of the top k."""

    values: Tensor
    ids: Tensor | None
    size: int  # In bytes, as it arrived.


@dataclass(frozen=True)
class HiddenStates:
    """vLLM's pooling endpoint. It gives each token's final state, as raw numbers."""

    client: Client
    model: str
    width: int
    dtype: torch.dtype

    def score(self, tokens: list[int], targets: Sequence[int]) -> Reply:
        """`targets` are indices into `tokens`, in rising order. The state before each predicts it."""
        tokens = tokens[: targets[-1]]
        body = {"model": self.model, "input": [tokens], "task": "token_embed", "use_activation": False}
        body |= {"encoding_format": "bytes", "embed_dtype": str(self.dtype).removeprefix("torch.")}
        reply = self.client.request("/pooling", body)
        with self.client.reading("/pooling"):
            if len(reply.content) != len(tokens) * self.width * self.dtype.itemsize:
                raise ValueError(f"{len(reply.content):,} bytes are not {len(tokens)} states of width {self.width}")
            states = torch.frombuffer(bytearray(reply.content), dtype=self.dtype).view(len(tokens), self.width)
            states = states[[target - 1 for target in targets]]
            if not states.isfinite().all():
                raise ValueError("its states are not finite")
        return Reply(states, None, reply.num_bytes_downloaded)


@dataclass(frozen=True)
class LogProbs(ABC):
    """A server that generates. Of a given sequence, it tells only the k likeliest tokens at each position.

    With a `k` of 0 it is asked only about each token of the sequence itself.
    """

    client: Client
    model: str
    k: int
    vocab: int
    adapter: str | None = None  # Its name on the server, if the teacher is one.

    path = ""

    def score(self, tokens: list[int], targets: Sequence[int]) -> Reply:
        tokens = tokens[: targets[-1] + 1]
        reply = self.client.request(self.path, self._scoring(tokens, targets[0]))
        with self.client.reading(self.path):
            ranked, count = self._ranked(reply.json(), len(tokens), targets), self.k or 1
            if not self.k:
                ranked = [[x for x in each if x[1] == tokens[at]] for at, each in zip(targets, ranked, strict=True)]
            if not all(math.isfinite(value) for each in ranked for value, _ in each):
                raise ValueError("its numbers are not finite")
            tops = [sorted(each, reverse=True)[:count] for each in ranked]
            if any(len({token for _, token in top}) != count for top in tops):
                raise ValueError(f"it has fewer than {count} tokens for a position")
            log_probs = torch.tensor([[value for value, _ in top] for top in tops], dtype=torch.float32)
            ids = torch.tensor([[token for _, token in top] for top in tops], dtype=torch.long)
            if (log_probs.logsumexp(-1) > 0.05).any():
                raise ValueError("its numbers are not log-probabilities")
            self._check_ids(ids.flatten().tolist())
        return Reply(log_probs, ids, reply.num_bytes_downloaded)

    def complete(self, prompt: list[int], sampling: Sampling, seed: int) -> list[int]:
        if unknown := sampling.extra_settings:
            raise ValueError(f"`generation_config` sets {unknown}, which a teacher's server is not given. Unset it.")
        # Whatever a request leaves out, a server takes from the model's own defaults.
        settings: dict[str, Any] = filters_of(sampling.config)
        settings["top_k"] = settings["top_k"] or -1
        settings["temperature"] = (sampling.config.temperature or 1.0) if sampling.config.do_sample else 0.0
        settings["stop_token_ids"] = sorted(sampling.stop_ids)
        reply = self.client.request(self.path, self._sampling(prompt, settings, sampling.room(prompt), seed % 2**31))
        with self.client.reading(self.path):
            ids = self._sampled(reply.json())
            self._check_ids(ids)
        # A server cannot be told which ids the student lacks, so a sample ends before the first of them.
        shared = sampling.vocab or self.vocab
        end = next((i for i, token in enumerate(ids) if token >= shared or token in sampling.banned), len(ids))
        return sampling.until_stop(ids[:end])

    def _check_ids(self, ids: list[int]) -> None:
        if not ids or not all(isinstance(token, int) and 0 <= token < self.vocab for token in ids):
            raise ValueError(f"it has no token ids, or some that are not among the teacher's {self.vocab:,}")

    @abstractmethod
    def _scoring(self, tokens: list[int], first_target: int) -> dict[str, Any]: ...

    @abstractmethod
    def _ranked(self, reply: Any, length: int, targets: Sequence[int]) -> list[Ranked]: ...

    @abstractmethod
    def _sampling(self, prompt: list[int], settings: dict[str, Any], room: int, seed: int) -> dict[str, Any]: ...

    @abstractmethod
    def _sampled(self, reply: Any) -> list[int]: ...


def _of_length(entries: list[Any], length: int) -> list[Any]:
    if len(entries) != length:
        raise ValueError(f"it has {len(entries)} positions for {length} tokens")
    return entries


class VllmLogProbs(LogProbs):
    path = "/v1/completions"

    def _scoring(self, tokens: list[int], first_target: int) -> dict[str, Any]:
        return {"model": self.model, "prompt": tokens, "max_tokens": 1, "temperature": 0, "prompt_logprobs": self.k}

    def _ranked(self, reply: Any, length: int, targets: Sequence[int]) -> list[Ranked]:
        entries = _of_length(reply["choices"][0]["prompt_logprobs"], length)
        return [[(each["logprob"], int(token)) for token, each in entries[target].items()] for target in targets]

    def _sampling(self, prompt: list[int], settings: dict[str, Any], room: int, seed: int) -> dict[str, Any]:
        return settings | {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": room,
            "seed": seed,
            "return_token_ids": True,
        }

    def _sampled(self, reply: Any) -> list[int]:
        return reply["choices"][0]["token_ids"]


class SglangLogProbs(LogProbs):
    path = "/generate"

    @property
    def _which(self) -> dict[str, str]:
        """This endpoint takes no model's name, and would use an adapter's base."""
        return {"lora_path": self.adapter} if self.adapter else {}

    def _scoring(self, tokens: list[int], first_target: int) -> dict[str, Any]:
        scores = {"return_logprob": True, "logprob_start_len": first_target - 1, "top_logprobs_num": self.k}
        return {"input_ids": tokens, "sampling_params": {"max_new_tokens": 0}, **scores, **self._which}

    def _ranked(self, reply: Any, length: int, targets: Sequence[int]) -> list[Ranked]:
        told = reply["meta_info"]
        entries = told["input_top_logprobs"] if self.k else [[x] for x in told["input_token_logprobs"]]
        if len(entries) != length:  # They begin at `logprob_start_len`, and end with the last token in any case.
            _of_length(entries, length - targets[0] + 1)
        return [[(value, token) for value, token, *_ in entries[target - length]] for target in targets]

    def _sampling(self, prompt: list[int], settings: dict[str, Any], room: int, seed: int) -> dict[str, Any]:
        return {"input_ids": prompt, "sampling_params": settings | {"max_new_tokens": room}, **self._which}

    def _sampled(self, reply: Any) -> list[int]:
        return reply["output_ids"]
