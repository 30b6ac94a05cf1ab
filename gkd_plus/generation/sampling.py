"""Samples completions, always with the KV cache."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel

from ..core._compat import shadowed
from ..core.distributed import any_rank, gathered, is_sharded
from ..data.batching.padding import padded_with_mask
from ..models.fast.end_to_end import arguments_of, is_prompt_tuned
from ..models.fast.row_attention import for_changing_lengths
from ..models.loading.languages import start_token
from ..models.longrope import longrope_threshold
from ..models.replica import inference
from ..models.tying import without_peft
from ..types import Row
from ..vision.image_inputs import ImageInputs
from ..vision.prompt_images import NO_IMAGES, PromptImages
from .decoding import CausalDecoding, Seq2SeqDecoding, cache_for_generate, can_decode, prompts_end_to_end
from .fixed_decoder import FixedShapeDecoder
from .picking import Picker
from .settings import GPU_TOKENS_PER_READ, Ids, Sampling

_BLIND_TO_PADDING = {"typical_p", "epsilon_cutoff", "eta_cutoff", "min_new_tokens", "suppress_tokens", "bos_token_id"}


class Writer(Protocol):
    """A student or a teacher that can write answers."""

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        """One for each row's `prompt`. All ranks call this together, and some may have no row."""


def sample_rows(
    model: PreTrainedModel,
    rows: Sequence[Row],
    sampling: Sampling,
    seed: int,
    image_inputs: ImageInputs | None,
    decoder: FixedShapeDecoder | None,
) -> Ids:
    prompt_images = PromptImages(image_inputs, [row.images for row in rows])
    return sample(model, [row.prompt for row in rows], sampling, seed, prompt_images, decoder)


def sample(
    model: PreTrainedModel,
    prompts: Ids,
    sampling: Sampling,
    seed: int,
    prompt_images: PromptImages = NO_IMAGES,
    decoder: FixedShapeDecoder | None = None,
) -> Ids:
    """A completion for each prompt, with its stop token if it reached one. The model's `decoder` is used if it can be.

    All ranks must call this. They may have different numbers of prompts, even none.
    """
    synced = is_sharded(model)
    threshold = longrope_threshold(model.config) or math.inf
    order = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    # Past longrope's threshold, the positions of a whole batch change, and `generate` computes its cache again.
    long = [i for i in order if len(prompts[i]) + sampling.room(prompts[i]) > threshold]
    rest = order[: len(order) - len(long)]
    completions: Ids = [[] for _ in prompts]
    with inference(model), for_changing_lengths(sampling.device):
        prompts_end_to_end(model)
        is_probed = decoder is not None and can_decode(model) and not model.config.is_encoder_decoder
        unpadded = bool(decoder and is_probed and decoder.fails_with_padding(model))
        serving = decoder if decoder and not unpadded and decoder.serves(model, sampling) else None
        is_fast = sampling.custom is None and not sampling.extra_settings and can_decode(model) and not unpadded
        batches = _in_batches(rest, sampling.batch_size)
        batches = batches if is_fast else _for_generate(model, rest, prompts, sampling, unpadded)
        decode = partial(_decode, decoder=serving)
        for draw, groups in ((decode if is_fast else _generate, batches), (_generate, [[i] for i in long])):
            rounds = max(gathered([len(groups)])) if synced else len(groups)
            for rows in groups + [[]] * (rounds - len(groups)):
                own, seen = [prompts[i] for i in rows], prompt_images.of(rows)
                if (
                    synced and seen.image_inputs is not None and not seen
                ):  # Another rank may be running the vision tower.
                    blank = seen.image_inputs.blank_row()
                    own, seen = [*own, blank.prompt], replace(seen, images=[*seen.images, blank.images])
                drawn = draw(model, own or [[0]], sampling, seed, synced, seen)
                seed += 1
                for i, completion in zip(rows, drawn, strict=False):
                    completions[i] = completion
    if decoder is not None:
        decoder.rest()
    return completions


def _in_batches(rows: list[int], size: int) -> list[list[int]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _for_generate(
    model: PreTrainedModel, rows: list[int], prompts: Ids, sampling: Sampling, unpadded: bool
) -> list[list[int]]:
    """`generate` gives a batch one number of new tokens. Where it would also count padding, there is none."""
    counts_padding = unpadded or is_prompt_tuned(model) or not _BLIND_TO_PADDING.issuperset(sampling.extra_settings)
    is_causal = not model.config.is_encoder_decoder
    if is_causal and not can_decode(model) and "position_ids" not in arguments_of(model):
        return _in_batches(rows, 1)  # RWKV reads padding, and mixes up the states of a batch.
    counts_padding &= is_causal
    alike = groupby(rows, lambda i: len(prompts[i]) if counts_padding else sampling.room(prompts[i]))
    return [batch for _, group in alike for batch in _in_batches(list(group), sampling.batch_size)]


def _decode(
    model: PreTrainedModel,
    prompts: Ids,
    sampling: Sampling,
    seed: int,
    synced: bool,
    prompt_images: PromptImages,
    decoder: FixedShapeDecoder | None,
) -> Ids:
    batch: CausalDecoding | Seq2SeqDecoding
    keys = list(zip(map(tuple, prompts), prompt_images.keys(len(prompts)), strict=True))
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    firsts = [keys.index(key) for key in places]  # The samples of one prompt share its computation.
    distinct = [prompts[i] for i in firsts]
    if model.config.is_encoder_decoder:
        batch, so_far = Seq2SeqDecoding(model, distinct, sampling.device), [[start_token(model)]] * len(prompts)
    else:  # Sharded ranks must make the same number of calls, and may not all have a common prefix.
        batch, so_far = CausalDecoding(model, distinct, sampling.device, not synced, prompt_images.of(firsts)), prompts
    logits = batch.logits
    if len(distinct) < len(prompts):
        copies = torch.tensor([places[key] for key in keys], device=logits.device)
        batch.keep(copies)
        logits = logits[copies]
    pick = Picker(sampling, logits.shape[1], torch.Generator(logits.device).manual_seed(seed))
    seen, rooms = pick.marked(so_far), [sampling.room(prompt) for prompt in prompts]
    tokens = pick(logits, seen)
    if sampling.config.forced_bos_token_id is not None:
        tokens.fill_(sampling.config.forced_bos_token_id)
    if decoder is not None and isinstance(batch, CausalDecoding):
        return decoder.run_to_the_end(batch, tokens, seen, rooms, sampling, seed)
    return _run_to_the_end(batch, pick, tokens, seen, rooms, sampling, synced)


def _run_to_the_end(
    batch: CausalDecoding | Seq2SeqDecoding,
    pick: Picker,
    tokens: Tensor,
    seen: Tensor | None,
    rooms: list[int],
    sampling: Sampling,
    synced: bool,
) -> Ids:
    """`tokens` are the rows' first, and `rooms` the most that each may have."""
    completions: Ids = [[] for _ in rooms]
    active, stop_ids, unread = list(range(len(rooms))), sampling.stop_ids, [tokens]
    per_read = 1 if synced else sampling.tokens_per_read or (1 if tokens.is_cpu else GPU_TOKENS_PER_READ)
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
            tokens, seen = tokens[kept], None if seen is None else seen[kept]
        unread = []
        for _ in range(min([per_read, *(rooms[row] - len(completions[row]) for row in active)])):
            batch.step(tokens, idle=not going)
            tokens = pick(batch.logits, seen, last=tokens)
            unread.append(tokens)


def _generate(
    model: PreTrainedModel, prompts: Ids, sampling: Sampling, seed: int, synced: bool, prompt_images: PromptImages
) -> Ids:
    causal = not model.config.is_encoder_decoder
    config = copy.deepcopy(sampling.config)
    config.update(use_cache=True, max_new_tokens=min(map(sampling.room, prompts)))
    if config.do_sample and config.top_k is None:  # It would be 50.
        config.top_k = 0
    config.decoder_start_token_id = None if causal else start_token(model)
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
        sequences = model.generate(
            **inputs | prompt_images.inputs(model, ids), generation_config=config, synced_gpus=synced
        )
    return [sampling.until_stop(row) for row in sequences[:, ids.shape[1] if causal else 1 :].tolist()]
