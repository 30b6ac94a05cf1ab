"""Finds tied weights, such as a head and its embeddings, and separates them where an adapter has made them differ."""

from collections import Counter
from copy import deepcopy
from typing import Any

from peft.utils.other import ModulesToSaveWrapper
from torch import nn

from .._compat import adapter_layers


def tied_ids(model: nn.Module) -> set[int]:
    """The `id` of each parameter that `model` holds under more than one name."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return {key for key, count in uses.items() if count > 1}


def _untie(model: nn.Module, layers: list[nn.Module]) -> None:
    """Give its own copy to each user of a tied parameter that one of `layers` holds."""
    shared = tied_ids(model)
    # Holds the originals, so that no copy can be given the id of one that has been freed.
    tied = {id(p): p for layer in layers for p in layer.parameters() if id(p) in shared}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if id(parameter) in tied:
                setattr(module, name, deepcopy(parameter))


def untie_replaced_layers(model: nn.Module) -> None:
    """accelerate puts a tied layer that PEFT trains a copy of into its own FSDP group, and FSDP refuses the tie."""
    _untie(model, [layer.original_module for layer in model.modules() if isinstance(layer, ModulesToSaveWrapper)])


def merged(model: Any) -> Any:
    """Uses `model` up. PEFT alone would merge an adapter on one of two tied layers into the other as well."""
    base = model.get_base_model()
    base.config = deepcopy(base.config)  # PEFT records in it that the layers are no longer tied.
    _untie(base, adapter_layers(base))
    return model.merge_and_unload(safe_merge=True)
