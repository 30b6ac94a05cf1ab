"""Finds tied weights, such as a head and its embeddings, and separates them where an adapter has made them differ."""

from copy import deepcopy

from accelerate.utils import find_tied_parameters
from peft import PeftModel
from peft.utils.other import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel

from ..core._compat import adapter_layers


def without_peft(model: nn.Module) -> PreTrainedModel:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def _untie(model: nn.Module, layers: list[nn.Module]) -> None:
    """Give its own copy to each user of a tied parameter that one of `layers` holds."""
    held = {parameter for layer in layers for parameter in layer.parameters()}
    for names in find_tied_parameters(model):
        if (shared := model.get_parameter(names[0])) in held:
            for name in names:
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, deepcopy(shared))


def untie_replaced_layers(model: nn.Module) -> None:
    """accelerate puts a tied layer that PEFT trains a copy of into its own FSDP group, and FSDP refuses the tie."""
    _untie(model, [layer.original_module for layer in model.modules() if isinstance(layer, ModulesToSaveWrapper)])


def merged(model: PeftModel) -> PreTrainedModel:
    """Uses `model` up. PEFT alone would merge an adapter on one of two tied layers into the other as well."""
    base = model.get_base_model()
    base.config = deepcopy(base.config)  # PEFT records in it that the layers are no longer tied.
    _untie(base, adapter_layers(base))
    return model.merge_and_unload(safe_merge=True)
