"""One batch being decoded with a KV cache, from which finished rows can be dropped.

transformers' continuous batching does this too, but switches the model to paged attention, sets memory aside for its
cache, has no encoder-decoder support and cannot keep sharded ranks in step.
"""

import math
from itertools import accumulate

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from ..data.batching.padding import padded_with_mask
from ..models.fast.end_to_end import EndToEnd, Verdict, arguments_of, end_to_end_of, is_prompt_tuned, shared_length
from ..models.fast.row_attention import base_attention
from ..models.layers import cache_kinds, first_position, keeps_keys
from ..models.loading.languages import start_token
from ..models.tying import without_peft
from ..vision.prompt_images import NO_IMAGES, PromptImages
from .fixed_cache import Slot, tensors_in

_GROWTH = 64


def can_decode(model: PreTrainedModel) -> bool:
    """Whether the loops here can call the model. Any other, such as remote code, goes through `generate`."""
    if model.config.is_encoder_decoder and hasattr(model.config, "num_experts"):
        return False
    needed = {"cache", "encoder_outputs"} if model.config.is_encoder_decoder else {"cache"}
    return needed <= arguments_of(model) and not is_prompt_tuned(model)


def prompts_end_to_end(model: PreTrainedModel) -> EndToEnd | None:
    """None unless its cache can be cut into rows afterwards. All ranks must make the first call together."""
    probed = end_to_end_of(model)
    if probed is None or cache_kinds(model.config) != {DynamicLayer} or "logits_to_keep" not in arguments_of(model):
        return None
    return probed if probed.decide() == Verdict() else None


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

    def reorder_cache(self, indices: Tensor) -> None:
        if not self.room:
            return super().reorder_cache(indices)
        self.room, used = [x.index_select(0, indices.to(x.device)) for x in self.room], self.keys.shape[2]
        self.keys, self.values = (x[:, :, :used] for x in self.room)


def _own_cache(outputs: ModelOutput) -> Cache:
    """A decoder that could attend to an encoder has a second cache for that."""
    return getattr(outputs.cache, "self_attention_cache", outputs.cache)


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
        self.extra = {"logits_to_keep": 1} if "logits_to_keep" in arguments_of(model) else {}
        self.takes_positions, self.has_keys = "position_ids" in arguments_of(model), keeps_keys(model.config)
        probed = None if prompt_images else prompts_end_to_end(model)
        self.takes_ready_mask = probed is not None and base_attention(model.config) == "sdpa"
        if probed is not None:
            self.logits = self._read_end_to_end(probed, prompts, device)
        else:
            self.logits = self._read_padded(prompts, device, share_prefix, prompt_images)
        layers = self.cache.layers
        layers[:] = [_RoomyLayer(x) if type(x) is DynamicLayer and x.is_initialized else x for x in layers]

    def _read_end_to_end(self, probed: EndToEnd, prompts: list[list[int]], device: torch.device) -> Tensor:
        """One call with no padding, after which the cache is laid out by rows."""
        rows = probed.rows([len(prompt) for prompt in prompts], [prompt[:-1] for prompt in prompts])
        lasts = torch.tensor(list(accumulate(rows.rest))) + rows.shared - 1
        outputs = self.model(**probed.inputs(rows, prompts), logits_to_keep=lasts, use_cache=True)
        places, self.mask = (x.to(device) for x in padded_with_mask(rows.places(), 0, left=True))
        self.cache, self.positions = (
            _own_cache(outputs),
            self.mask.sum(1, keepdim=True) - 1 + first_position(self.model),
        )
        for layer in filter(lambda layer: layer.is_initialized, self.cache.layers):
            layer.keys, layer.values = (
                x[0][:, places.to(x.device)].transpose(0, 1) for x in (layer.keys, layer.values)
            )
        return outputs.logits[0]

    def _read_padded(
        self, prompts: list[list[int]], device: torch.device, share_prefix: bool, prompt_images: PromptImages
    ) -> Tensor:
        model = self.model
        # Padding then lies between the prefix and the rest, which would use up a sliding window.
        share_prefix &= cache_kinds(model.config) == {DynamicLayer} and not hasattr(model.config, "window_size")
        share_prefix &= self.takes_positions and not prompt_images
        shared = shared_length([prompt[:-1] for prompt in prompts]) if share_prefix else 0
        if shared:
            opening = torch.tensor([prompts[0][:shared]], device=device)
            self.cache = _own_cache(model(input_ids=opening, use_cache=True, **self.extra))
            self.cache.batch_repeat_interleave(len(prompts))
        ids, mask = (x.to(device) for x in padded_with_mask([prompt[shared:] for prompt in prompts], 0, left=True))
        self.mask = torch.cat([mask.new_ones(len(mask), shared), mask], 1)
        self.positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, shared:] + first_position(model)
        images = prompt_images.inputs(model, ids)
        if images and hasattr(core := without_peft(model).base_model, "get_rope_index"):
            # An image's tokens lie on a grid, so the text after it goes on from a lower position.
            self.positions = core.get_rope_index(ids, attention_mask=self.mask, **images)[0]
        logits = self._forward(ids, self.mask, **images)
        self.positions = self.positions[0] if self.positions.dim() == 3 else self.positions
        return logits

    def _forward(self, ids: Tensor, mask: Tensor | None, **images: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "attention_mask": mask, **images}
        inputs |= {"position_ids": self.positions} if self.takes_positions else {}
        outputs = self.model(**inputs, cache=self.cache, use_cache=True, **self.extra)
        self.cache = _own_cache(outputs)
        return outputs.logits[:, -1]

    def give_up_cache(self) -> dict[Slot, Tensor]:
        """For another loop to go on with."""
        cache, self.cache = self.cache, None
        return dict(tensors_in(cache))

    def keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.mask, self.positions = self.mask[rows], self.positions[rows]

    def step(self, tokens: Tensor, idle: bool) -> None:
        """An `idle` step only keeps this rank in step with the others, and must not run out of positions."""
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        self.positions = self.positions[:, -1:] + (not idle)
        # Given a mask of two dimensions, transformers waits for the device to learn whether it has any padding.
        mask = self.mask.bool()[:, None, None] if self.takes_ready_mask else self.mask
        self.logits = self._forward(tokens[:, None], mask if self.has_keys else None)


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
