"""Makes a student from chosen layers of a teacher."""

import copy
import warnings
from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..core._compat import new_model_like
from ..core.formats import refuse_if_later
from ..vision.tower import tower_names

LAYER_MAP = "gkd_plus_layer_map"  # In the student's config: {"format_version": 1, "layers": ..., "encoder_layers": ...}
_DEPTH_FIELDS = {"encoder_layers": ("encoder_layers", "num_layers"), "layers": ("decoder_layers", "num_decoder_layers")}


def depths(config: PreTrainedConfig) -> dict[str, int]:
    """The number of `layers` (the decoder's, in an encoder-decoder) and of any `encoder_layers`."""
    return {stack: getattr(owner, name) for stack, (owner, name) in _depth_fields(config).items()}


def _depth_fields(config: PreTrainedConfig) -> dict[str, tuple[PreTrainedConfig, str]]:
    if not config.is_encoder_decoder:
        return {"layers": (config.get_text_config(), "num_hidden_layers")}
    found = {stack: next((n for n in names if hasattr(config, n)), None) for stack, names in _DEPTH_FIELDS.items()}
    if None in found.values():
        raise ValueError(f"Cannot tell how many encoder and decoder layers a {config.model_type} model has.")
    return {stack: (config, str(name)) for stack, name in found.items()}


def recorded_layers(config: PreTrainedConfig, stack: str) -> list[int] | None:
    record = getattr(config, LAYER_MAP, None) or {"format_version": 1}
    refuse_if_later(record, f"The student's `{LAYER_MAP}`")
    return record.get(stack)  # type: ignore[return-value]


def shrink_model(
    teacher: PreTrainedModel, layers: int | Sequence[int], encoder_layers: int | Sequence[int] | None = None
) -> PreTrainedModel:
    """A new model with some of `teacher`'s layers and a copy of everything else.

    Args:
        teacher: a transformers model such as T5, BART, Llama, GPT-2 or BERT.
        layers: the layers to keep, counted from 0, or how many. A count spreads them evenly from first to last.
        encoder_layers: the same for an encoder-decoder's encoder. By default it follows `layers`.

    The choice is recorded in the student's config, where the hidden-state loss finds it.
    """
    if hasattr(teacher, "peft_config") or getattr(teacher, "is_quantized", False):
        raise ValueError("`shrink_model` needs plain weights. Merge the adapter, or load without quantization.")
    if encoder_layers is not None and not teacher.config.is_encoder_decoder:
        raise ValueError("`encoder_layers` is for encoder-decoder models. Use `layers` alone.")
    wanted = {"layers": layers, "encoder_layers": layers if encoder_layers is None else encoder_layers}
    sizes, config = depths(teacher.config), copy.deepcopy(teacher.config)
    chosen = {stack: _choose(wanted[stack], size, stack) for stack, size in sizes.items()}
    for stack, (owner, name) in _depth_fields(config).items():
        setattr(owner, name, len(chosen[stack]))
        for field in ("layer_types", "mlp_layer_types", "no_rope_layers"):
            if len(per_layer := getattr(owner, field, None) or ()) == sizes[stack] and stack == "layers":
                setattr(owner, field, [per_layer[i] for i in chosen[stack]])
    if hasattr(config, "num_decoder_layers") and len(chosen["layers"]) > len(chosen["encoder_layers"]):
        warnings.warn(
            "transformers' own `generate` fails on a T5 whose decoder is deeper than its encoder.", stacklevel=2
        )
    setattr(config, LAYER_MAP, {"format_version": 1, **chosen})
    config.name_or_path = ""  # It is no longer that checkpoint, and must not be taken for it.

    student = new_model_like(teacher, config)
    _copy_ties(teacher, student)
    stacks = {
        f"{name}.": chosen["encoder_layers" if "encoder_layers" in chosen and "encoder" in name else "layers"]
        for name, module in student.named_modules()
        if isinstance(module, nn.ModuleList) and name.rpartition(".")[2] in ("layers", "layer", "block", "blocks", "h")
        if not name.startswith(tuple(tower_names(student)))  # A vision tower stays whole.
    }
    weights = teacher.state_dict()
    student.load_state_dict({name: weights[_teacher_name(name, stacks)] for name in student.state_dict()})
    if getattr(teacher, "generation_config", None) is not None:
        student.generation_config = copy.deepcopy(teacher.generation_config)
    return student.to(teacher.device).train(teacher.training)


def _choose(wanted: int | Sequence[int], size: int, stack: str) -> list[int]:
    if isinstance(wanted, int) and 0 < wanted <= size:
        return [size - 1] if wanted == 1 else [round(i * (size - 1) / (wanted - 1)) for i in range(wanted)]
    if isinstance(wanted, int) or not wanted or not all(0 <= i < size for i in wanted):
        raise ValueError(
            f"`{stack}` is {wanted}. Give a count from 1 to {size}, or a list of layers from 0 to {size - 1}."
        )
    return list(wanted)


def _copy_ties(teacher: PreTrainedModel, student: PreTrainedModel) -> None:
    """A config can claim tied embeddings that the checkpoint has apart, as FLAN-T5's does."""
    head = student.get_output_embeddings()
    if head is not None and teacher.get_output_embeddings().weight is not teacher.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.detach().clone())


def _teacher_name(name: str, stacks: dict[str, list[int]]) -> str:
    prefix = min((prefix for prefix in stacks if name.startswith(prefix)), key=len, default=None)
    if prefix is None:
        return name
    index, _, rest = name.removeprefix(prefix).partition(".")
    # T5 has one relative position bias for a whole stack, kept in its first block.
    shared = "relative_attention_bias" in rest and index == "0"
    return f"{prefix}{0 if shared else stacks[prefix][int(index)]}.{rest}"
