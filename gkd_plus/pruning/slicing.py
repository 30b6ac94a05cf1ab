"""Builds the smaller model from the parts of its teacher that matter most."""

import copy

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .importance import Importance
from .shapes import Shape, config_for, head_width, shape_of


def _best(scores: Tensor, count: int) -> Tensor:
    """In their own order, along the last dimension."""
    return scores.topk(count).indices.sort().values


def _columns(heads: Tensor, width: int) -> Tensor:
    return (heads.flatten()[:, None] * width + torch.arange(width, device=heads.device)).flatten()


def _kept_in_layer(found: Importance, name: str, shape: Shape, channels: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """For each of its projections, the outputs and the inputs."""
    whole, width = shape_of(found.model.config), head_width(found.model.config)
    scores = found.inputs_of(f"{name}.self_attn.o_proj").view(whole.groups, whole.heads_a_group, width).sum(-1)
    inside = _best(scores, shape.heads_a_group)  # A head can stay only with the keys and values of its group.
    groups = _best(scores.gather(1, inside).sum(1), shape.groups)
    queries, keys = _columns(groups[:, None] * whole.heads_a_group + inside[groups], width), _columns(groups, width)
    neurons = _best(found.inputs_of(f"{name}.mlp.down_proj"), shape.mlp)
    reading = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "gate_proj": neurons, "up_proj": neurons}
    kept = {part: (outputs, channels) for part, outputs in reading.items()}
    return kept | {"o_proj": (channels, queries), "down_proj": (channels, neurons)}


@torch.no_grad()
def sliced(found: Importance, shape: Shape) -> PreTrainedModel:
    teacher, channels = found.model, _best(found.channels(), shape.hidden)
    layers, weights = _best(found.layers(), shape.layers).tolist(), {}
    kept = {layer: _kept_in_layer(found, f"model.layers.{layer}", shape, channels) for layer in layers}
    for name, weight in teacher.state_dict().items():
        module, words = name.rpartition(".")[0], name.split(".")
        layer = int(words[2]) if words[1] == "layers" else None
        if layer is not None and layer not in layers:
            continue
        if words[-2].endswith("_proj") and layer is not None:
            outputs, inputs = kept[layer][words[-2]]
            weight = weight[outputs][:, inputs] if weight.dim() == 2 else weight[outputs]
        elif module in found.squares:  # A norm now divides by the size of the kept channels alone.
            squares = found.squares[module]
            weight = (weight[channels] * (squares[channels].mean() / squares.mean()).sqrt()).to(weight.dtype)
        elif layer is None:
            weight = weight[:, channels]
        weights[name if layer is None else ".".join([*words[:2], str(layers.index(layer)), *words[3:]])] = weight
    config = config_for(teacher.config, shape, layers)
    if config.tie_word_embeddings:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    student = type(teacher).from_pretrained(None, config=config, state_dict=weights, dtype=teacher.dtype)
    student.generation_config = copy.deepcopy(teacher.generation_config)
    return student.to(teacher.device)
