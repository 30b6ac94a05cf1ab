"""The sizes that a Llama-like model can be pruned to."""

import copy
from dataclasses import dataclass, replace
from itertools import product

from transformers import PreTrainedConfig

from ..models.loading.weights import skeleton
from ..models.shrink import keep_layers

FAMILIES = ("llama", "ministral", "mistral", "qwen2", "qwen3", "smollm3")
BLOCK = 32  # Every width is a multiple of it, so that the model can be quantised.
TOLERANCE = 0.03
_SHARES = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2)


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    groups: int  # Heads of keys and values.
    heads_a_group: int
    mlp: int

    @property
    def heads(self) -> int:
        return self.groups * self.heads_a_group

    def __str__(self) -> str:
        heads = f"{self.heads} heads with {self.groups} for keys and values,"
        return f"{self.layers} layers, a hidden width of {self.hidden}, {heads} and an MLP of {self.mlp}"


def head_width(config: PreTrainedConfig) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def shape_of(config: PreTrainedConfig) -> Shape:
    if config.model_type not in FAMILIES or getattr(config, "quantization_config", None):
        kind = f"quantised {config.model_type}" if config.model_type in FAMILIES else config.model_type
        raise ValueError(
            f"`--parameters` cannot prune a {kind} model. It takes unquantised models of the types "
            f"{', '.join(FAMILIES)}. Drop whole layers with `--layers` instead."
        )
    groups = config.num_key_value_heads
    heads_a_group = config.num_attention_heads // groups
    return Shape(config.num_hidden_layers, config.hidden_size, groups, heads_a_group, config.intermediate_size)


def config_for(teacher: PreTrainedConfig, shape: Shape, layers: list[int]) -> PreTrainedConfig:
    """`layers` are the teacher's that are kept."""
    config = keep_layers(copy.deepcopy(teacher), {"layers": layers})
    config.head_dim, config.hidden_size, config.intermediate_size = head_width(teacher), shape.hidden, shape.mlp
    config.num_attention_heads, config.num_key_value_heads = shape.heads, shape.groups
    return config


def parameters(teacher: PreTrainedConfig, shape: Shape) -> int:
    one = skeleton(config_for(teacher, shape, [0]))
    return int(one.num_parameters() + (shape.layers - 1) * sum(x.numel() for x in one.model.layers.parameters()))


def shapes_near(teacher: PreTrainedConfig, wanted: int) -> list[Shape]:
    """Those within the tolerance, or else the nearest one. The MLP takes up what the other sizes leave."""
    whole, width = shape_of(teacher), head_width(teacher)
    if wanted >= (size := parameters(teacher, whole)):
        raise ValueError(f"The teacher has {size:,} parameters. Ask for fewer than that, and not for {wanted:,}.")
    depths = {max(1, round(share * whole.layers)) for share in _SHARES}
    heads = product(range(1, whole.groups + 1), range(1, whole.heads_a_group + 1))
    errors: dict[Shape, float] = {}
    for groups, heads_a_group in (each for each in heads if each[0] * each[1] * width % BLOCK == 0):
        # Some configs refuse a hidden width that the number of heads does not divide.
        allowed = [x for x in range(BLOCK, whole.hidden + 1, BLOCK) if x % (groups * heads_a_group) == 0]
        for hidden in {min(allowed, key=lambda x: abs(x - share * whole.hidden)) for share in _SHARES if allowed}:
            narrowest = Shape(1, hidden, groups, heads_a_group, BLOCK)
            one, two = (parameters(teacher, replace(narrowest, layers=count)) for count in (1, 2))
            for layers in depths:
                fixed, block = one + (layers - 1) * (two - one), layers * BLOCK * 3 * hidden
                blocks = max(0, min(round((wanted - fixed) / block), whole.mlp // BLOCK - 1))
                shape = replace(narrowest, layers=layers, mlp=(blocks + 1) * BLOCK)
                errors[shape] = abs((fixed + blocks * block) / wanted - 1)
    nearest = min(errors, key=errors.__getitem__, default=None)
    if nearest is None or errors[nearest] > 0.25:
        least = f"The smallest has {parameters(teacher, nearest):,}." if nearest else "Its widths are too small."
        raise ValueError(f"No shape of this model has about {wanted:,} parameters. {least}")
    return [shape for shape, error in errors.items() if error <= TOLERANCE] or [nearest]
