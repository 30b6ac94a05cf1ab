"""Samples completions, always with the KV cache."""

import copy
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from .._compat import shadowed
from ..data.eyes import Eyes
from ..data.padding import padded_with_mask
from ..distributed import any_rank, gathered, is_sharded
from ..models.longrope import longrope_threshold
from ..models.replica import inference
from ..models.row_attention import for_changing_lengths
from ..models.tying import without_peft
from ..types import Row, to_device
from .decoding import CausalDecoding, Seq2SeqDecoding, cache_for_generate, can_decode, is_prompt_tuned
from .picking import FILTERS, Picker
from .sight import NO_SIGHT, Sight

Ids = list[list[int]]
OwnSampler = Callable[..., tuple[Tensor, Tensor, Tensor]]  # As TRL's `generate_on_policy_outputs`.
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
_BLIND_TO_PADDING = {"typical_p", "epsilon_cutoff", "eta_cutoff", "min_new_tokens", "suppress_tokens", "bos_token_id"}
_GPU_TOKENS_PER_READ = 8  # A read makes the host wait for a GPU. A row that has stopped runs on until the next one.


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


@runtime_checkable
class Writer(Protocol):
    """A student or a teacher that can write answers."""

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        """One for each row's `prompt`. All ranks call this together, and some may have no row."""


def derived_seed(*parts: int | str) -> int:
    return random.Random(repr(parts)).getrandbits(62)


def sample_rows(model: PreTrainedModel, rows: Sequence[Row], sampling: Sampling, seed: int, eyes: Eyes | None) -> Ids:
    return sample(model, [row.prompt for row in rows], sampling, seed, Sight(eyes, [row.images for row in rows]))


def sample(model: PreTrainedModel, prompts: Ids, sampling: Sampling, seed: int, sight: Sight = NO_SIGHT) -> Ids:
    """A completion for each prompt, with its stop token if it reached one.

    If `model` is sharded, all ranks must call this. They may have different numbers of prompts, even none.
    """
    synced = is_sharded(model)
    threshold = longrope_threshold(model.config) or math.inf
    is_fast = sampling.custom is None and not sampling.extra_settings and can_decode(model)
    order = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    # Past longrope's threshold, the positions of a whole batch change, and `generate` computes its cache again.
    long = [i for i in order if len(prompts[i]) + sampling.room(prompts[i]) > threshold]
    rest = order[: len(order) - len(long)]
    batches = _in_batches(rest, sampling.batch_size) if is_fast else _for_generate(model, rest, prompts, sampling)
    completions: Ids = [[] for _ in prompts]
    with inference(model), for_changing_lengths(sampling.device):
        for draw, groups in ((_decode if is_fast else _generate, batches), (_generate, [[i] for i in long])):
            rounds = max(gathered([len(groups)])) if synced else len(groups)
            for rows in groups + [[]] * (rounds - len(groups)):
                own, seen = [prompts[i] for i in rows], sight.of(rows)
                if synced and seen.eyes is not None and not seen:  # Another rank may be running the vision tower.
                    blank = seen.eyes.blank_row()
                    own, seen = [*own, blank.prompt], replace(seen, images=[*seen.images, blank.images])
                drawn = draw(model, own or [[0]], sampling, seed, synced, seen)
                seed += 1
                for i, completion in zip(rows, drawn, strict=False):
                    completions[i] = completion
    return completions


def _in_batches(rows: list[int], size: int) -> list[list[int]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _for_generate(model: PreTrainedModel, rows: list[int], prompts: Ids, sampling: Sampling) -> list[list[int]]:
    """`generate` gives a batch one number of new tokens. Where it would also count padding, there is none."""
    counts_padding = is_prompt_tuned(model) or not _BLIND_TO_PADDING.issuperset(sampling.extra_settings)
    counts_padding &= not model.config.is_encoder_decoder
    alike = groupby(rows, lambda i: len(prompts[i]) if counts_padding else sampling.room(prompts[i]))
    return [batch for _, group in alike for batch in _in_batches(list(group), sampling.batch_size)]


def _decode(model: PreTrainedModel, prompts: Ids, sampling: Sampling, seed: int, synced: bool, sight: Sight) -> Ids:
    batch: CausalDecoding | Seq2SeqDecoding
    keys = list(zip(map(tuple, prompts), sight.keys(len(prompts)), strict=True))
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    firsts = [keys.index(key) for key in places]  # The samples of one prompt share its computation.
    distinct = [prompts[i] for i in firsts]
    if model.config.is_encoder_decoder:
        batch, seen = (
            Seq2SeqDecoding(model, distinct, sampling.device),
            [[model.config.decoder_start_token_id]] * len(prompts),
        )
    else:  # Sharded ranks must make the same number of calls, and may not all have a common prefix.
        batch, seen = CausalDecoding(model, distinct, sampling.device, not synced, sight.of(firsts)), prompts
    logits = batch.logits
    if len(distinct) < len(prompts):
        copies = torch.tensor([places[key] for key in keys], device=logits.device)
        batch.keep(copies)
        logits = logits[copies]
    pick = Picker(sampling.config, sampling.restrict, seen, logits, seed)
    tokens = pick(logits)
    if sampling.config.forced_bos_token_id is not None:
        tokens.fill_(sampling.config.forced_bos_token_id)
    return _run_to_the_end(batch, pick, tokens, [sampling.room(prompt) for prompt in prompts], sampling, synced)


def _run_to_the_end(
    batch: CausalDecoding | Seq2SeqDecoding,
    pick: Picker,
    tokens: Tensor,
    rooms: list[int],
    sampling: Sampling,
    synced: bool,
) -> Ids:
    """`tokens` are the rows' first, and `rooms` the most that each may have."""
    completions: Ids = [[] for _ in rooms]
    active, stop_ids, unread = list(range(len(rooms))), sampling.stop_ids, [tokens]
    per_read = 1 if synced else sampling.tokens_per_read or (1 if tokens.is_cpu else _GPU_TOKENS_PER_READ)
    while True:
        going = []
        for slot, (row, new) in enumerate(zip(active, torch.stack(unread, 1).tolist(), strict=False)):
            completions[row] += sampling.until_stop(new)
            if completions[row][-1] not in stop_ids and len(completions[row]) < rooms[row]:
                going.append(slot)
        if not (any_rank(bool(going)) if synced else going):
            return completions
        active = [active[slot] for slot in going]
        if max(1, len(going)) < len(tokens):
            kept = torch.tensor(going or [0], device=tokens.device)
            batch.keep(kept)
            pick.keep(kept)
            tokens = tokens[kept]
        unread = []
        for _ in range(min([per_read, *(rooms[row] - len(completions[row]) for row in active)])):
            batch.step(tokens, idle=not going)
            tokens = pick(batch.logits, last=tokens)
            unread.append(tokens)


def _generate(model: PreTrainedModel, prompts: Ids, sampling: Sampling, seed: int, synced: bool, sight: Sight) -> Ids:
    causal = not model.config.is_encoder_decoder
    config = copy.deepcopy(sampling.config)
    config.update(use_cache=True, max_new_tokens=min(map(sampling.room, prompts)))
    config.decoder_start_token_id = None if causal else model.config.decoder_start_token_id
    ids, mask = (x.to(sampling.device) for x in padded_with_mask(prompts, config.pad_token_id or 0, left=causal))
    devices: dict[str, Any] = (
        {"devices": []}
        if sampling.device.type == "cpu"
        else {"devices": [sampling.device], "device_type": sampling.device.type}
    )
    # `generate` fills unset options from the model's own defaults, such as a repetition penalty.
    with torch.random.fork_rng(**devices), shadowed(without_peft(model), "generation_config", config):
        torch.manual_seed(seed)
        if sampling.custom is not None:
            _, _, labels = sampling.custom(model, {"prompts": ids, "prompt_attention_mask": mask}, config)
            return [row[row >= 0].tolist() for row in labels]
        if causal:  # A repetition penalty sees the padding, so that holds a token which the row has anyway.
            ids = torch.where(mask.bool(), ids, ids[:, -1:])
        restrict = LogitsProcessorList([lambda _, scores: sampling.restrict(scores)])
        inputs = {"input_ids": ids, "attention_mask": mask, "logits_processor": restrict} | cache_for_generate(model)
        sequences = model.generate(**inputs | sight.inputs(model, ids), generation_config=config, synced_gpus=synced)
    return [sampling.until_stop(row) for row in sequences[:, ids.shape[1] if causal else 1 :].tolist()]
