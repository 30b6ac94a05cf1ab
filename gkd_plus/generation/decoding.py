"""One batch being decoded with a KV cache, from which finished rows can be dropped.

transformers' continuous batching does this too, but switches the model to paged attention, sets memory aside for its
cache, has no encoder-decoder support and cannot keep sharded ranks in step.
"""

import inspect
import math
from itertools import accumulate, pairwise
from os.path import commonprefix

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import BaseModelOutput

from ..data.batching.padding import padded_with_mask
from ..models.fast.row_attention import attention_inputs, has_row_attention
from ..models.fast.varlen import attends_in_one_call, rows_attention
from ..models.loading.languages import start_token
from ..models.tying import without_peft
from ..vision.prompt_images import NO_IMAGES, PromptImages

_GROWTH = 64


def _parameters(model: PreTrainedModel) -> set[str]:
    return set(inspect.signature(type(without_peft(model)).forward).parameters)


def _cache_kinds(model: PreTrainedModel) -> set[type]:
    return {type(layer) for layer in DynamicCache(config=model.config).layers}


def is_prompt_tuned(model: PreTrainedModel) -> bool:
    return any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values())


def can_decode(model: PreTrainedModel) -> bool:
    """False for recurrent, hybrid, ALiBi and remote-code models, for prompt tuning, and for an encoder-decoder
    with experts. They go through `generate`.
    """
    needed = {"cache", "encoder_outputs" if model.config.is_encoder_decoder else "position_ids"}
    return (
        needed <= _parameters(model)
        and not is_prompt_tuned(model)
        and not (model.config.is_encoder_decoder and hasattr(model.config, "num_experts"))
        and _cache_kinds(model) <= {DynamicLayer, DynamicSlidingWindowLayer}
    )


def cache_for_generate(model: PreTrainedModel) -> dict[str, EncoderDecoderCache]:
    """`generate` sizes a T5's cache by its encoder, and so fails when the decoder is deeper."""
    deeper = getattr(model.config, "num_decoder_layers", 0) > getattr(model.config, "num_layers", math.inf)
    return {"cache": EncoderDecoderCache(DynamicCache(), DynamicCache())} if deeper else {}


class _RoomyLayer(DynamicLayer):
    """Appends into spare room, where `DynamicLayer` copies the whole cache for every token."""

    def __init__(self, filled: DynamicLayer) -> None:
        self.__dict__.update(filled.__dict__)
        self.room: list[Tensor] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        used = self.keys.shape[2]
        needed = used + key_states.shape[2]
        if not self.room or self.room[0].shape[2] < needed or len(self.room[0]) != len(self.keys):
            self.room = [
                torch.nn.functional.pad(x, (0, 0, 0, needed - used + _GROWTH)) for x in (self.keys, self.values)
            ]
        self.room[0][:, :, used:needed], self.room[1][:, :, used:needed] = key_states, value_states
        self.keys: Tensor = self.room[0][:, :, :needed]
        self.values: Tensor = self.room[1][:, :, :needed]
        return self.keys, self.values

    def batch_select_indices(self, indices: Tensor) -> None:
        if not self.room:
            return super().batch_select_indices(indices)
        self.room, used = [x.index_select(0, indices.to(x.device)) for x in self.room], self.keys.shape[2]
        self.keys, self.values = (x[:, :, :used] for x in self.room)


def _shared_length(prompts: list[list[int]]) -> int:
    return len(commonprefix([prompt[:-1] for prompt in prompts])) if len(prompts) > 1 else 0  # type: ignore[type-var]


class CausalDecoding:
    cache: Cache
    mask: Tensor  # `[rows, cached tokens]`
    positions: Tensor  # `[rows, any]`. The last column is that of each row's latest token.

    def __init__(
        self,
        model: PreTrainedModel,
        prompts: list[list[int]],
        device: torch.device,
        share_prefix: bool,
        prompt_images: PromptImages = NO_IMAGES,
    ) -> None:
        self.model, self.cache = model, None
        self.extra = {"logits_to_keep": 1} if "logits_to_keep" in _parameters(model) else {}
        self.by_rows = has_row_attention(model) and not prompt_images
        if self.by_rows:
            self.logits = self._read_end_to_end(prompts, device)
        else:
            self.logits = self._read_padded(prompts, device, share_prefix, prompt_images)
        layers = self.cache.layers
        layers[:] = [_RoomyLayer(x) if type(x) is DynamicLayer and x.is_initialized else x for x in layers]

    def _read_end_to_end(self, prompts: list[list[int]], device: torch.device) -> Tensor:
        """One call with no padding, after which the cache is laid out by rows."""
        lengths = [len(prompt) for prompt in prompts]
        attention = rows_attention(_shared_length(prompts), lengths, attends_in_one_call(self.model), device)
        shared = attention.shared
        ends = list(accumulate(attention.rest, initial=shared))
        ids = prompts[0][:shared] + [token for prompt in prompts for token in prompt[shared:]]
        positions = [*range(shared), *(i for prompt in prompts for i in range(shared, len(prompt)))]
        outputs = self.model(
            input_ids=torch.tensor([ids], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=torch.tensor(ends[1:]) - 1,
            use_cache=True,
            **attention_inputs(attention),
        )
        each_rows = [[*range(shared), *range(start, end)] for start, end in pairwise(ends)]
        places, self.mask = (x.to(device) for x in padded_with_mask(each_rows, 0, left=True))
        self.cache, self.positions = outputs.cache, self.mask.sum(1, keepdim=True) - 1
        for layer in outputs.cache.layers:
            layer.keys, layer.values = (
                x[0][:, places.to(x.device)].transpose(0, 1) for x in (layer.keys, layer.values)
            )
        return outputs.logits[0]

    def _read_padded(
        self, prompts: list[list[int]], device: torch.device, share_prefix: bool, prompt_images: PromptImages
    ) -> Tensor:
        model = self.model
        # Padding then lies between the prefix and the rest, which would use up a sliding window.
        share_prefix &= (
            _cache_kinds(model) == {DynamicLayer} and not hasattr(model.config, "window_size") and not prompt_images
        )
        shared = _shared_length(prompts) if share_prefix else 0
        if shared:
            self.cache = model(
                input_ids=torch.tensor([prompts[0][:shared]], device=device), use_cache=True, **self.extra
            ).cache
            self.cache.batch_repeat_interleave(len(prompts))
        ids, mask = (x.to(device) for x in padded_with_mask([prompt[shared:] for prompt in prompts], 0, left=True))
        self.mask = torch.cat([mask.new_ones(len(mask), shared), mask], 1)
        self.positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, shared:]
        images = prompt_images.inputs(model, ids)
        if images and hasattr(core := without_peft(model).base_model, "get_rope_index"):
            # An image's tokens lie on a grid, so the text after it goes on from a lower position.
            self.positions = core.get_rope_index(ids, attention_mask=self.mask, **images)[0]
        logits = self._forward(ids, self.mask, **images)
        self.positions = self.positions[0] if self.positions.dim() == 3 else self.positions
        return logits

    def _forward(self, ids: Tensor, mask: Tensor, **images: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": self.positions, **images}
        outputs = self.model(**inputs, cache=self.cache, use_cache=True, **self.extra)
        self.cache = outputs.cache
        return outputs.logits[:, -1]

    def give_up_cache(self) -> list[Tensor]:
        """Each layer's keys and then its values, for another loop to go on with."""
        cache, self.cache = self.cache, None
        return [states for layer in cache.layers for states in (layer.keys, layer.values)]

    def keep(self, rows: Tensor) -> None:
        self.cache.batch_select_indices(rows)
        self.mask, self.positions = self.mask[rows], self.positions[rows]

    def step(self, tokens: Tensor, idle: bool) -> None:
        """An `idle` step only keeps this rank in step with the others, and must not run out of positions."""
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        self.positions = self.positions[:, -1:] + (not idle)
        # Given a mask of two dimensions, transformers waits for the device to learn whether it has any padding.
        self.logits = self._forward(tokens[:, None], self.mask.bool()[:, None, None] if self.by_rows else self.mask)


class Seq2SeqDecoding:
    def __init__(self, model: PreTrainedModel, prompts: list[list[int]], device: torch.device) -> None:
        self.model = model
        ids, self.mask = (x.to(device) for x in padded_with_mask(prompts, model.generation_config.pad_token_id or 0))
        start = ids.new_full((len(ids), 1), start_token(model))
        outputs = model(input_ids=ids, attention_mask=self.mask, decoder_input_ids=start, use_cache=True)
        self.encoded, self.cache, self.logits = outputs.encoder_last_hidden_state, outputs.cache, outputs.logits[:, -1]

    def keep(self, rows: Tensor) -> None:
        self.cache.batch_select_indices(rows)
        self.mask, self.encoded = self.mask[rows], self.encoded[rows]

    def step(self, tokens: Tensor, idle: bool) -> None:
        inputs = {"encoder_outputs": BaseModelOutput(self.encoded), "attention_mask": self.mask}
        outputs = self.model(**inputs, decoder_input_ids=tokens[:, None], cache=self.cache, use_cache=True)
        self.logits = outputs.logits[:, -1]
