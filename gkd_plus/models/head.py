"""Runs a model for its final hidden states, so that `[batch, length, vocab]` logits never exist.

The model is called as usual, through its wrapper. For that one call its output layer is replaced by a function of the
supervised tokens' `Projection`. That function thus runs while ZeRO-3 or FSDP has the head gathered, and its result
passes through the hooks that they and DDP put on the layer and on the model.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from peft.utils.other import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from ..core._compat import forward_replaced
from ..core.distributed import note
from ..losses.rows import Squash
from ..losses.targets import Projection
from .replica import inference

_SCALES = ("logit_scale", "logits_scaling", "output_multiplier", "lm_head_multiplier")
_SOFTCAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def _output_layer(model: PreTrainedModel) -> nn.Linear | None:
    """The linear layer that makes the logits. None if it is something else, such as LoRA or a quantized layer."""
    layer = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if isinstance(layer, ModulesToSaveWrapper):
        active = [] if layer.disable_adapters else [a for a in layer.active_adapters if a in layer.modules_to_save]
        layer = layer.modules_to_save[active[0]] if active else layer.original_module
    return layer if getattr(type(layer), "forward", None) is nn.Linear.forward else None


@contextmanager
def _replaced(layer: nn.Module, forward: Callable[[Tensor], Tensor], after: Callable | None = None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(forward_replaced(layer, forward))
        if after is not None:
            stack.enter_context(layer.register_forward_hook(after))
        yield


def _bias(model: PreTrainedModel, layer: nn.Linear) -> Tensor | None:
    extra = getattr(model, "final_logits_bias", None)  # BART's.
    if extra is None:
        return layer.bias
    return extra[0].to(layer.weight) + (0 if layer.bias is None else layer.bias)


@dataclass(frozen=True)
class HeadReader:
    """Reads `model`'s head. A `squash` of None means that it could not be extracted: the model's logits are used."""

    model: PreTrainedModel
    squash: Squash | None

    def __call__(
        self,
        wrapped: nn.Module,
        inputs: dict[str, Any],
        select: Callable[[Tensor], Tensor],
        use: Callable[[Projection], Tensor],
        finish: Callable[[Tensor, ModelOutput], Tensor] = lambda value, outputs: value,
    ) -> Tensor:
        """`finish(use(projection of the selected positions), the model's outputs)`, inside one call of `wrapped`."""
        layer = None if self.squash is None else _output_layer(self.model)
        values: list[Tensor] = []
        stand_in: list[Tensor] = []

        def head(hidden: Tensor) -> Tensor:
            assert layer is not None and self.squash is not None
            stand_in.append(hidden.new_zeros(len(hidden), 1, len(layer.weight)))
            return use(Projection(select(hidden), layer.weight, _bias(self.model, layer), self.squash))

        def after_head(module: nn.Module, args: object, value: Tensor) -> Tensor:
            values.append(value)
            return stand_in[0]  # For the model to scale or cap in place of the real logits.

        def after_model(module: nn.Module, args: object, outputs: ModelOutput) -> dict[str, Tensor]:
            value = values[0] if values else use(Projection(select(outputs["logits"])))
            return {"value": finish(value, outputs)}

        with ExitStack() as stack:
            if layer is not None:
                stack.enter_context(_replaced(layer, head, after_head))
            stack.enter_context(self.model.register_forward_hook(after_model, prepend=True))
            return wrapped(**inputs, use_cache=False)["value"]


def check_head(model: PreTrainedModel, device: torch.device, role: str) -> HeadReader:
    """Compare the extracted head with the model's own logits on a short input.

    If the model is sharded, all ranks must call this.
    """
    ids = torch.arange(3, 7, device=device)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    layer, squash = _output_layer(model), None
    if layer is not None:
        seen: list[tuple[Tensor, Tensor | None]] = []

        def loud_head(hidden: Tensor) -> Tensor:
            # A real head's output can be too small to show a soft cap, so the model is handed a wide range instead.
            raw = F.linear(hidden, layer.weight)
            noise = torch.randn(raw.shape, generator=torch.Generator().manual_seed(0))
            raw = raw + 40 * noise.to(raw)
            bias = _bias(model, layer)
            seen.append((raw.float().clone(), None if bias is None else bias.float().clone()))
            return raw if layer.bias is None else raw + layer.bias

        with inference(model), _replaced(layer, loud_head):
            logits = model(**inputs, use_cache=False)["logits"].float()
        if len(seen) == 1 and seen[0][0].shape == logits.shape and logits.shape[1] >= ids.shape[1]:
            raw, bias = seen[0]
            squash = _best_squash(model.config.get_text_config(), raw if bias is None else raw + bias, logits)
    if squash is None:
        note(
            f"The {role}'s logits are not a plain linear layer's, so its own logits are used. The loss is the same, "
            "but needs more memory."
        )
    return HeadReader(model, squash)


def _best_squash(config: PreTrainedConfig, raw: Tensor, logits: Tensor) -> Squash | None:
    if logits.isnan().any():  # Nothing can be told from them, and the run is about to stop.
        return Squash()
    factors = [value for name in _SCALES if (value := getattr(config, name, None))]
    caps = [value for name in _SOFTCAPS if (value := getattr(config, name, None))]
    # Models disagree on whether to multiply or divide by a field of one name, so the logits decide.
    options = [Squash(scale, cap) for scale in (1.0, *factors, *(1 / f for f in factors)) for cap in (None, *caps)]
    errors = [((option(raw) - logits.to(raw.device)).abs().max() / logits.abs().max()).item() for option in options]
    rounded = torch.equal(logits, logits.bfloat16().float()) or torch.equal(logits, logits.half().float())
    return options[errors.index(min(errors))] if min(errors) < (2e-2 if rounded else 1e-5) else None
