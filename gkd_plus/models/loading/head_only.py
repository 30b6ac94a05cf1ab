"""Reads a teacher's head from its checkpoint, without any of its layers."""

import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ...losses.rows import Squash
from ...losses.targets import Projection
from ..head import check_head
from .hub import find_file, hub_kwargs
from .weights import random_model

_INSTEAD = "Serve it for generation instead, which gives its top k."


def read_head(
    name: str, kwargs: dict[str, Any], config: PreTrainedConfig, dtype: torch.dtype, device: torch.device
) -> Projection:
    """A projection of no tokens. Of a checkpoint on the hub, only the file that holds the head is downloaded."""
    outline = random_model(_without_layers(config))
    squash, layer = _squash(outline, name), outline.get_output_embeddings()
    text, files = config.get_text_config(decoder=True), _files(name, kwargs)

    def read(parameter: Tensor) -> Tensor:
        # A tied head has two names. Multimodal checkpoints put other prefixes before them than the model has.
        named = outline.named_parameters(remove_duplicate=False)
        endings = [key.split(".")[-2:] for key, each in named if each is parameter]
        keys = sorted((key for key in files if key.split(".")[-2:] in endings), key=len)
        if not keys:
            raise ValueError(f"Found no head in the safetensors files of {name}. {_INSTEAD}")
        with safe_open(cached_file(name, files[keys[0]], **hub_kwargs(kwargs)), "pt") as file:
            stored = file.get_tensor(keys[0])
        if stored.shape != (text.vocab_size, *parameter.shape[1:]) or stored.element_size() < 2:
            raise ValueError(f"The head of {name} is quantized, or is not the size that its config says. {_INSTEAD}")
        return stored.to(device, dtype)

    weight = read(layer.weight)
    head = Projection(weight[:0], weight, None if layer.bias is None else read(layer.bias))
    if head.has_broken_head():
        raise ValueError(f"The head of {name} is not finite. Check its checkpoint.")
    return replace(head, squash=squash)


def _files(name: str, kwargs: dict[str, Any]) -> dict[str, str]:
    """The file that holds each of the checkpoint's tensors."""
    if index := find_file(name, SAFE_WEIGHTS_INDEX_NAME, kwargs):
        return json.loads(Path(index).read_text())["weight_map"]
    whole = find_file(name, SAFE_WEIGHTS_NAME, kwargs)
    return dict.fromkeys(safe_open(whole, "pt").keys(), SAFE_WEIGHTS_NAME) if whole else {}


def _without_layers(config: PreTrainedConfig) -> PreTrainedConfig:
    config = deepcopy(config)
    for part in filter(None, [config, *(getattr(config, name, None) for name in config.sub_configs)]):
        for name, value in {"num_hidden_layers": 0, "depth": 0, "vocab_size": 64, "pad_token_id": 0}.items():
            if getattr(part, name, None) is not None:
                setattr(part, name, value)
    vars(config).pop("quantization_config", None)
    return config


def _squash(outline: PreTrainedModel, name: str) -> Squash:
    """What the model does after its head. It must do nothing between its final states and that head."""
    squash, inputs = check_head(outline, torch.device("cpu"), "teacher").squash, []
    if squash is not None:
        watch = outline.get_output_embeddings().register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
        with torch.no_grad(), watch:
            outline(input_ids=torch.arange(3, 7)[None], use_cache=False)
            states = outline.base_model(input_ids=torch.arange(3, 7)[None], use_cache=False)[0]
        if torch.equal(inputs[0], states):
            return squash
    raise ValueError(f"The logits of {name} are not its final hidden states times a linear head. {_INSTEAD}")
