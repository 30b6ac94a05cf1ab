"""Decoding with a few fixed sizes of batch and cache, each of which CUDA replays as a graph."""

import math
from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ..core._compat import attention_replaced, has_sdpa
from ..core.device_memory import fits_between_steps
from ..core.distributed import any_rank, gathered, is_sharded, note
from ..models.fast.end_to_end import obstacle_to_rows
from ..models.fast.first_use import passed_on_all_ranks
from ..models.fast.row_attention import AttentionName, base_attention
from ..models.layers import cache_kinds
from ..models.tying import without_peft
from .decoding import CausalDecoding
from .fixed_batch import FixedBatch, Progress
from .fixed_cache import Slot, can_be_fixed
from .graphs import Graphs, has_graphs, no_waiting
from .picking import Picker, draw_by_race, filters_of
from .probe import fault_in, plain_loop
from .settings import GPU_TOKENS_PER_READ, Ids, Sampling, derived_seed

LEAST_ROOM = 256
_MOST_BATCHES = 64  # A schedule for the temperature, say, would otherwise pile up graphs.

# SDPA with a mask that is added to the scores. A mask of booleans would be converted to that in every layer.
_DECODING = AttentionName("gkd_plus_decoding")
AttentionInterface.register(_DECODING, AttentionInterface()["sdpa"])
AttentionMaskInterface.register(_DECODING, AttentionMaskInterface()["eager"])


class FixedShapeDecoder:
    """For one model, or for the copies that are made of it. `wanted` is the option `fixed_shape_decoding`."""

    def __init__(self, role: str, device: torch.device, wanted: bool | None = None) -> None:
        self.role, self.device, self.wanted = role, device, wanted
        self.is_on = has_graphs(device) if wanted is None else wanted
        self._graphs = Graphs(device)
        self._is_checked = self._has_told = False
        self._loop_faults: list[str] | None = None
        self._storage: dict[Slot, Tensor] = {}  # Flat. The cache of every size of batch lies in it.
        self._batches: dict[Hashable, FixedBatch] = {}
        self._addresses: list[int] = []  # Of the weights that the graphs read.

    def fails_with_padding(self, model: PreTrainedModel) -> bool:
        """Whether even the plain loop is wrong for a causal model. All ranks must call this."""
        if self._loop_faults is None:
            self._loop_faults = gathered([fault] if (fault := fault_in(plain_loop, model, self.device)) else [])
            for fault in self._loop_faults[:1]:
                note(
                    f"The {self.role} cannot sample a padded batch ({fault}), so only prompts of one length share one."
                )
        return bool(self._loop_faults)

    def serves(self, model: PreTrainedModel, sampling: Sampling) -> bool:
        """All ranks must call this. The first time, it compares its logits with those of a call with no cache."""
        if not self.is_on:
            return False
        obstacle = obstacle_to_fixed_shapes(model) or _obstacle_in(sampling)
        if not self._is_checked and not any_rank(obstacle is not None):
            self._is_checked, otherwise = True, f"the {self.role} decodes without fixed shapes"
            self.is_on = passed_on_all_ranks(self.fault(model, sampling), otherwise)
        if obstacle and self.wanted and not self._has_told:
            self._has_told = True
            note(f"`fixed_shape_decoding` does not apply to the {self.role}, since {obstacle}.")
        return self.is_on and self._is_checked and obstacle is None

    def fault(self, model: PreTrainedModel, sampling: Sampling) -> str | None:
        return fault_in(partial(self._four_steps, sampling), model, self.device)

    def keeps_weights(self, copy: PreTrainedModel, weights: list[Tensor]) -> bool:
        """Whether the next copy should be made in this one's `weights`, so that the graphs stay valid."""
        return self.is_on and obstacle_to_fixed_shapes(copy) is None and fits_between_steps(weights, self.device)

    def rest(self) -> None:
        """Sampling is over for now. The cache and the graphs stay if they leave room for training."""
        if self._storage and not (self.is_on and fits_between_steps(list(self._storage.values()), self.device)):
            self._forget()
            self._storage = {}

    def run_to_the_end(
        self, read: CausalDecoding, tokens: Tensor, seen: Tensor | None, rooms: list[int], sampling: Sampling, seed: int
    ) -> Ids:
        """Takes over the prompts that were `read`. `tokens` are the rows' first, and `rooms` the most for each."""
        completions, stop_ids = [[token] for token in tokens.tolist()], sampling.stop_ids
        left = [0 if own[0] in stop_ids else room - 1 for own, room in zip(completions, rooms, strict=True)]
        progress = Progress(read.mask.bool(), tokens, read.positions[:, -1] + 1, tokens.new_tensor(left), seen)
        cache = read.give_up_cache()
        rows, columns = list(range(len(left))), read.mask.shape[1]  # `rows` has the row in each place of the batch.
        batch, largest = None, 8 * math.ceil(len(rows) / 8)
        self._start(read.model, derived_seed("fixed shapes", seed))
        while going := [place for place, count in enumerate(left) if count]:
            size = min(_power_of_two(len(going)), largest, sampling.batch_size)
            if batch is None or size < batch.rows or columns == batch.room:
                if batch is not None:
                    cache, progress = dict(batch.tensors), batch.progress(columns)
                rows, index, batch = [rows[place] for place in going], tokens.new_tensor(going), None
                room = _room(columns, max(left))
                moved = self._moved(cache, index, size, columns, room)
                batch = self._batch(moved, room, progress.of(index), read.logits.shape[1], sampling)
                del moved
            steps = min(sampling.tokens_per_read or GPU_TOKENS_PER_READ, max(left), batch.room - columns)
            self._advance(batch, read.model, steps)
            written, left = batch.read(columns, columns + steps)
            columns += steps
            for row, new in zip(rows, written, strict=False):
                completions[row] += new
        return completions

    def _start(self, model: PreTrainedModel, seed: int) -> None:
        self._graphs.generator.manual_seed(seed)
        addresses = [tensor.data_ptr() for tensor in chain(model.parameters(), model.buffers())]
        if addresses != self._addresses or len(self._batches) > _MOST_BATCHES:
            self._forget()
        self._addresses = addresses

    def _advance(self, batch: FixedBatch, model: PreTrainedModel, steps: int) -> None:
        with _decoding_attention(model):
            for _ in range(steps):
                self._graphs.run(batch, partial(batch.step, model))

    def _moved(self, cache: dict[Slot, Tensor], kept: Tensor, rows: int, columns: int, room: int) -> dict[Slot, Tensor]:
        """The `kept` rows, in a cache of that size. It empties `cache` a layer at a time, so that none exists twice."""
        # Under autocast the keys come in a wider dtype than the values.
        dtypes = {slot: cache[replace(slot, name="values") if slot.by_column else slot].dtype for slot in cache}
        sizes = {slot: (slot.shape(like, rows, room), dtypes[slot]) for slot, like in cache.items()}
        has = {slot: (len(flat), flat.dtype) for slot, flat in self._storage.items()}
        grows = any(slot not in has or has[slot][0] < x.numel() or has[slot][1] != y for slot, (x, y) in sizes.items())
        if grows:
            self._forget()
            self._storage = {}
        moved = {}
        for slot, (shape, dtype) in sizes.items():
            given = cache.pop(slot)[kept]
            if grows:
                self._storage[slot] = given.new_empty(shape.numel(), dtype=dtype)
            # A NaN that an earlier batch has left would get through the mask, so the rest is cleared.
            moved[slot] = self._storage[slot][: shape.numel()].view(shape).zero_()
            slot.fill(moved[slot], given, columns)
        return moved

    def _batch(
        self, cache: dict[Slot, Tensor], room: int, progress: Progress, width: int, sampling: Sampling
    ) -> FixedBatch:
        """The one for that `cache`, loaded with `progress`. Its logits are `width` wide."""
        key = len(next(iter(cache.values()))), room, _settings(sampling)
        if key not in self._batches:
            pick = Picker(sampling, width, self._graphs.generator, draw_by_race)
            self._batches[key] = FixedBatch(cache, room, pick, sampling.stop_ids)
        self._batches[key].load(progress)
        return self._batches[key]

    def _forget(self) -> None:
        self._graphs.forget()
        self._batches.clear()

    def _four_steps(self, sampling: Sampling, read: CausalDecoding, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """One that must not wait for the device, one that is recorded, and two replays."""
        rows, model = torch.arange(len(tokens), device=self.device), read.model
        columns, width = read.mask.shape[1], read.logits.shape[1]
        self._start(model, seed=0)
        room, progress = _room(columns, 4), Progress(read.mask.bool(), tokens, read.positions[:, -1] + 1, tokens, None)
        batch = self._batch(self._moved(read.give_up_cache(), rows, 4, columns, room), room, progress, width, sampling)
        batch.logits = read.logits.new_empty(batch.rows, width)
        with _decoding_attention(model), no_waiting(self.device):
            batch.step(model)
        given, found = [tokens], [batch.logits[rows]]
        for _ in range(3):
            given.append(batch.tokens[rows])
            self._advance(batch, model, 1)
            found.append(batch.logits[rows])
        return torch.stack(given, 1), torch.stack(found, 1)


def _decoding_attention(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Flash attention would read from the device to leave out the padding."""
    is_eager = base_attention(model.config) == "eager" or not has_sdpa(without_peft(model))
    return attention_replaced(model.config, "eager" if is_eager else _DECODING)


def obstacle_to_fixed_shapes(model: PreTrainedModel) -> str | None:
    """As far as is known without running it."""
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if obstacle := obstacle_to_rows(model):
        return obstacle
    if not all(map(can_be_fixed, cache_kinds(model.config))):
        return "it has a kind of cache of its own"
    rope = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    for kind in (each.get("rope_type", "") for each in (rope, *rope.values()) if isinstance(each, dict)):
        if "dynamic" in kind or kind == "longrope":
            return f"its `{kind}` positions read from the device"
    if is_sharded(model):
        return "its weights are not gathered"
    devices = {weight.device for weight in model.parameters()}
    return "its weights are not all on one device" if len(devices) > 1 or torch.device("meta") in devices else None


def _obstacle_in(sampling: Sampling) -> str | None:
    if sampling.custom is not None:
        return "a function of yours samples"
    return f"only `generate` knows {sampling.extra_settings}" if sampling.extra_settings else None


def _settings(sampling: Sampling) -> Hashable:
    """All that a recorded step has taken from them."""
    config, stops = sampling.config, frozenset(sampling.stop_ids)
    return config.do_sample, config.temperature, *filters_of(config).values(), stops, sampling.vocab, sampling.banned


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _room(columns: int, left: int) -> int:
    """One of 256, 384, 512, 768 and so on. A cache grows with its samples, since most stop long before their limit."""
    needed = max(LEAST_ROOM, columns + min(left, LEAST_ROOM // 2))
    power = _power_of_two(needed)
    return power * 3 // 4 if needed <= power * 3 // 4 else power
