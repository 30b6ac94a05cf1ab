"""Finds the blocks that a model repeats, and tells their kinds."""

from torch import nn
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DummyLayer, DynamicLayer, LinearAttentionLayer

from .tying import without_peft


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """The members of its outermost `ModuleList`s, such as its decoder layers."""
    stacks = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    outermost = [stack for name, stack in stacks if not any(name.startswith(f"{other}.") for other, _ in stacks)]
    return [layer for stack in outermost for layer in stack if not isinstance(layer, nn.ModuleList | nn.ModuleDict)]


def cache_kinds(config: PreTrainedConfig) -> set[type]:
    """What the layers keep from one token to the next, by the classes of their caches."""
    return {type(layer) for layer in DynamicCache(config=config).layers} - {DummyLayer} or {DynamicLayer}


def is_hybrid(config: PreTrainedConfig) -> bool:
    """Whether a layer has a convolution or a recurrence."""
    return any(issubclass(kind, LinearAttentionLayer) for kind in cache_kinds(config))


def keeps_keys(config: PreTrainedConfig) -> bool:
    """Whether any layer has attention."""
    return any(issubclass(kind, DynamicLayer) for kind in cache_kinds(config))


def first_position(model: nn.Module) -> int:
    """RoBERTa's kin count from the id of their padding token on."""
    embeddings = getattr(without_peft(model).base_model, "embeddings", None)
    return embeddings.padding_idx + 1 if embeddings and hasattr(embeddings, "create_position_ids_from_input_ids") else 0
