"""Finds out, before step 1, whether a server is the teacher that was named, and what it can give."""

from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from .client import Client, ServerError
from .scoring import HiddenStates, LogProbs, SglangLogProbs, VllmLogProbs

_FIRST_PATIENCE = 20  # Seconds. A mistyped address should not cost the whole timeout.
_WITHOUT_FINAL_NORM = ("kimi_linear", "mimo", "step")  # vLLM applies it only when it computes their logits.
_PROBE = [3, 4, 5, 6], [2, 3]


@dataclass(frozen=True)
class Server:
    scorer: HiddenStates | LogProbs
    context: int | None  # The longest row that it can score.

    @property
    def is_exact(self) -> bool:
        return isinstance(self.scorer, HiddenStates)

    def __str__(self) -> str:
        gives = "exact hidden states"
        if isinstance(self.scorer, LogProbs):
            gives = f"its top {self.scorer.k}" if self.scorer.k else "the log-probability of each given token"
        return f"{self.scorer.client.url}, which gives {gives}"


def connect(
    client: Client,
    name: str,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase | None,
    dtype: torch.dtype,
    k: int,
) -> Server:
    """The server's own kind decides between hidden states and the top k."""
    card, client.after_outage = _card(client, name), partial(_card, client, name)
    if tokenizer is not None:
        _check_tokens(client, card["id"], name, tokenizer)
    text, context = config.get_text_config(decoder=True), card.get("max_model_len")
    is_sglang = card.get("owned_by") == "sglang"
    states = HiddenStates(client, card["id"], text.hidden_size, dtype)
    if not is_sglang and _pools(states):
        if text.model_type.startswith(_WITHOUT_FINAL_NORM):
            raise client.error(
                f"gives a {text.model_type} model's states without their final norm. Serve it for generation."
            )
        return Server(states, context)
    kind = SglangLogProbs if is_sglang else VllmLogProbs
    log_probs = kind(
        client, card["id"], min(k, text.vocab_size), text.vocab_size, card["id"] if card.get("parent") else None
    )
    try:
        log_probs.score(*_PROBE)
    except ServerError as error:
        raise ServerError(
            f"{error} It was asked for its top {log_probs.k}. Lower `loss_top_k`, or start vLLM with `--max-logprobs "
            f"{log_probs.k}`. For an exact teacher, start it as docs/guides/teachers.md shows."
        ) from None
    return Server(log_probs, context and context - (6 if is_sglang else 1))  # Each keeps so many tokens for itself.


def _pools(states: HiddenStates) -> bool:
    try:
        states.score(*_PROBE)
    except ServerError as error:
        if error.status not in (400, 404, 405):
            raise
        return False
    return True


def _card(client: Client, name: str) -> dict[str, Any]:
    """A server may have loaded the model from another place, so only the last part of its name must agree."""
    reply = client.request("/v1/models", patience=_FIRST_PATIENCE)
    with client.reading("/v1/models"):
        cards, wanted = reply.json()["data"], PurePath(name).name.lower()
        for key in ("id", "root"):
            for card in cards:
                parts = PurePath(card.get(key) or "/").parts
                own = parts[-3].rpartition("--")[2] if parts[-2:-1] == ("snapshots",) else parts[-1]
                if wanted in (own.lower(), parts[-1].lower()):
                    return card | {"id": card["id"]}
        served = [card["id"] for card in cards]
    raise client.error(
        f"serves {served}, not the teacher {name}. Correct `teacher_model_name_or_path`. If they are one model, start "
        f"the server with `--served-model-name {name}`."
    )


def _check_tokens(client: Client, model: str, name: str, tokenizer: PreTrainedTokenizerBase) -> None:
    spread = range(0, len(tokenizer), max(1, len(tokenizer) // 200))
    ids = [i for i in spread if i not in tokenizer.added_tokens_decoder and tokenizer.decode([i]).strip().isalnum()]
    reply = client.request("/detokenize", {"model": model, "tokens": ids})
    with client.reading("/detokenize"):
        theirs = "".join(reply.json().get("prompt", reply.json().get("text")).split())
    if theirs != "".join(tokenizer.decode(ids).split()):
        raise client.error(
            f"reads token ids differently from the tokenizer of {name}. Name the checkpoint that it serves."
        )
