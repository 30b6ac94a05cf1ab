"""Decoding with a few fixed sizes of batch and cache, each of which CUDA replays as a graph."""

import math
from collections.abc import Hashable
from functools import partial
from itertools import chain

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..core._compat import attention_replaced
from ..core.device_memory import fits_between_steps
from ..core.distributed import any_rank, is_sharded, note
from ..models.fast.first_use import HALF_LIMIT, described, mismatch, passed_on_all_ranks
from ..models.fast.row_attention import NAME, takes_own_attention
from .decoding import CausalDecoding, can_decode
from .fixed_batch import FixedBatch, Progress
from .graphs import Graphs, has_graphs, no_waiting
from .picking import Picker, draw_by_race, filters_of
from .settings import GPU_TOKENS_PER_READ, Ids, Sampling, derived_seed

LEAST_ROOM = 256
_MOST_BATCHES = 64  # A schedule for the temperature, say, would otherwise pile up graphs.
_FP32_LIMIT = 0.01  # Above the rounding of TF32.
_PROBE = [[3 + i * i % 11 for i in range(length)] for length in (2, 9, 140)]


class FixedShapeDecoder:
    """For one model, or for the copies that are made of it. `wanted` is the option `fixed_shape_decoding`."""

    def __init__(self, role: str, device: torch.device, wanted: bool | None = None) -> None:
        self.role, self.device, self.wanted = role, device, wanted
        self.is_on = has_graphs(device) if wanted is None else wanted
        self._graphs = Graphs(device)
        self._is_checked = self._has_told = False
        self._storage: list[Tensor] = []  # Flat. The cache of every size of batch lies in it.
        self._batches: dict[Hashable, FixedBatch] = {}
        self._addresses: list[int] = []  # Of the weights that the graphs read.

    def serves(self, model: PreTrainedModel, sampling: Sampling) -> bool:
        """All ranks must call this. The first time, it compares its logits with those of plain decoding."""
        if not self.is_on:
            return False
        obstacle = _obstacle(model) or _obstacle_in(sampling)
        if not self._is_checked and not any_rank(obstacle is not None):
            self._is_checked, otherwise = True, f"the {self.role} decodes without fixed shapes"
            self.is_on = passed_on_all_ranks(self._fault(model, sampling), otherwise)
        if obstacle and self.wanted and not self._has_told:
            self._has_told = True
            note(f"`fixed_shape_decoding` does not apply to the {self.role}, since {obstacle}.")
        return self.is_on and self._is_checked and obstacle is None

    def keeps_weights(self, copy: PreTrainedModel, weights: list[Tensor]) -> bool:
        """Whether the next copy should be made in this one's `weights`, so that the graphs stay valid."""
        return self.is_on and _obstacle(copy) is None and fits_between_steps(weights, self.device)

    def rest(self) -> None:
        """Sampling is over for now. The cache and the graphs stay if they leave room for training."""
        if self._storage and not (self.is_on and fits_between_steps(self._storage, self.device)):
            self._forget()
            self._storage = []

    def run_to_the_end(
        self, read: CausalDecoding, tokens: Tensor, seen: Tensor | None, rooms: list[int], sampling: Sampling, seed: int
    ) -> Ids:
        """Takes over the prompts that were `read`. `tokens` are the rows' first, and `rooms` the most for each."""
        completions, stop_ids = [[token] for token in tokens.tolist()], sampling.stop_ids
        left = [0 if own[0] in stop_ids else room - 1 for own, room in zip(completions, rooms, strict=True)]
        cache, progress = read.give_up_cache(), Progress(read.mask.bool(), tokens, tokens.new_tensor(left), seen)
        rows, columns = list(range(len(left))), read.mask.shape[1]  # `rows` has the row in each place of the batch.
        batch, largest = None, 8 * math.ceil(len(rows) / 8)
        self._start(read.model, derived_seed("fixed shapes", seed))
        while going := [place for place, count in enumerate(left) if count]:
            size = min(_power_of_two(len(going)), largest, sampling.batch_size)
            if batch is None or size < batch.rows or columns == batch.room:
                if batch is not None:
                    cache, progress = [states[:, :, :columns] for states in batch.cache], batch.progress(columns)
                rows, index, batch = [rows[place] for place in going], tokens.new_tensor(going), None
                moved = self._moved(cache, index, size, _room(columns, max(left)))
                batch = self._batch(moved, progress.of(index), read.logits.shape[1], sampling)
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
        with attention_replaced(model.config, NAME):
            for _ in range(steps):
                self._graphs.run(batch, partial(batch.step, model))

    def _moved(self, cache: list[Tensor], kept: Tensor, rows: int, room: int) -> list[Tensor]:
        """The `kept` rows, in a cache of that size. It empties `cache` a layer at a time, so that none exists twice."""
        dtype, shape = cache[1].dtype, torch.Size([rows, cache[1].shape[1], room, cache[1].shape[3]])
        grows = not self._storage or len(self._storage[0]) < shape.numel() or self._storage[0].dtype != dtype
        if grows:
            self._forget()
            self._storage = []
        moved = []
        for index in range(len(cache)):
            given = cache.pop(0)[kept]
            if grows:  # The dtype is the values'. Under autocast the keys come wider.
                self._storage.append(given.new_empty(shape.numel(), dtype=dtype))
            # A NaN that an earlier batch has left would get through the mask, so the rest is cleared.
            moved.append(self._storage[index][: shape.numel()].view(shape).zero_())
            moved[-1][: len(given), :, : given.shape[2]] = given
        return moved

    def _batch(self, cache: list[Tensor], progress: Progress, width: int, sampling: Sampling) -> FixedBatch:
        """The one for that `cache`, loaded with `progress`. Its logits are `width` wide."""
        key = cache[0].shape, _settings(sampling)
        if key not in self._batches:
            pick = Picker(sampling, width, self._graphs.generator, draw_by_race)
            self._batches[key] = FixedBatch(cache, pick, sampling.stop_ids)
        self._batches[key].load(progress)
        return self._batches[key]

    def _forget(self) -> None:
        self._graphs.forget()
        self._batches.clear()

    def _fault(self, model: PreTrainedModel, sampling: Sampling) -> str | None:
        try:
            return self._compared(model, sampling)
        except Exception as error:
            return described(error)

    def _compared(self, model: PreTrainedModel, sampling: Sampling) -> str | None:
        """Takes four steps both ways: one that must not wait for the device, one that is recorded, and two replays."""
        plain = CausalDecoding(model, _PROBE, self.device, share_prefix=False)
        cache = [states for layer in plain.cache.layers for states in (layer.keys, layer.values)]
        rows, tokens = torch.tensor([[0, 1, 2], [5, 6, 7]], device=self.device)
        self._start(model, seed=0)
        cache = self._moved(cache, rows, 4, _room(plain.mask.shape[1], 4))
        batch = self._batch(cache, Progress(plain.mask.bool(), tokens, tokens, None), plain.logits.shape[1], sampling)
        batch.logits = plain.logits.new_empty(batch.rows, plain.logits.shape[1])
        with attention_replaced(model.config, NAME), no_waiting(self.device):
            batch.step(model)
        plain.step(tokens, idle=False)
        for _ in range(3):
            plain.step(batch.tokens[rows], idle=False)
            self._advance(batch, model, 1)
        limit = HALF_LIMIT if batch.mask.element_size() < 4 else _FP32_LIMIT
        return mismatch("logits", batch.logits[rows], plain.logits, limit)


def _obstacle(model: PreTrainedModel) -> str | None:
    rope = (getattr(model.config, "rope_parameters", None) or {}).get("rope_type", "default")
    if not (takes_own_attention(model.config) and can_decode(model)):
        return "its kind of model is not among those in docs/gpu.md"
    if "dynamic" in rope or rope == "longrope":
        return f"its `{rope}` positions read from the device"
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
