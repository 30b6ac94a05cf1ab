"""Makes a student from chosen layers of a teacher."""

import copy
import re
import warnings
from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..core._compat import new_model_like
from ..core.formats import refuse_if_later
from ..vision.tower import tower_names
from .loading.kinds import refuse_speech

LAYER_MAP = "gkd_plus_layer_map"  # In the student's config: {"format_version": 1, "layers": ..., "encoder_layers": ...}
_DEPTH_FIELDS = {"encoder_layers": ("encoder_layers", "num_layers"), "layers": ("decoder_layers", "num_decoder_layers")}
_PER_LAYER = re.compile("layer|window|heads|intermediate_size|experts|pattern")  # A config's lists with one entry each.
_BY_NUMBER = re.compile("(mlp_only|cross_attention|moe)_layers|full_attn_idxs|attn_layer_indices")
_PLACE = re.compile(r"_.*|training|(layer|block)_?(idx|id|num|number|index)|num_(hidden_)?layers|seed|store_\w+_kv")


def depths(config: PreTrainedConfig) -> dict[str, int]:
    """The number of `layers` (the decoder's, in an encoder-decoder) and of any `encoder_layers`."""
    return {stack: getattr(owner, name) for stack, (owner, name) in _depth_fields(config).items()}


def _depth_fields(config: PreTrainedConfig) -> dict[str, tuple[PreTrainedConfig, str]]:
    if not config.is_encoder_decoder and config.model_type != "prophetnet":
        return {"layers": (config.get_text_config(), "num_hidden_layers")}
    found = {stack: next((n for n in names if hasattr(config, n)), None) for stack, names in _DEPTH_FIELDS.items()}
    if None in found.values():
        raise ValueError(f"Cannot tell how many encoder and decoder layers a {config.model_type} model has.")
    return {stack: (config, str(name)) for stack, name in found.items()}


def recorded_layers(config: PreTrainedConfig, stack: str) -> list[int] | None:
    record = getattr(config, LAYER_MAP, None) or {"format_version": 1}
    refuse_if_later(record, f"The student's `{LAYER_MAP}`")
    return record.get(stack)  # type: ignore[return-value]


def keep_layers(config: PreTrainedConfig, chosen: dict[str, list[int]]) -> PreTrainedConfig:
    """Changes the config to have only those of each stack, and records them."""
    sizes = depths(config)
    for stack, (owner, name) in _depth_fields(config).items():
        setattr(owner, name, len(chosen[stack]))
        for field, value in vars(owner).items() if stack == "layers" else ():
            if isinstance(value, list | tuple) and _BY_NUMBER.fullmatch(field):
                vars(owner)[field] = [place for place, layer in enumerate(chosen[stack]) if layer in value]
            elif isinstance(value, list | tuple) and len(value) == sizes[stack] and _PER_LAYER.search(field):
                vars(owner)[field] = [value[layer] for layer in chosen[stack]]
    setattr(config, LAYER_MAP, {"format_version": 1, **chosen})
    config.name_or_path = ""  # It is no longer that checkpoint, and must not be taken for it.
    return config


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
    refuse_speech(teacher.config)
    if hasattr(teacher, "peft_config") or getattr(teacher, "is_quantized", False):
        raise ValueError("`shrink_model` needs plain weights. Merge the adapter, or load without quantization.")
    if encoder_layers is not None and not teacher.config.is_encoder_decoder:
        raise ValueError("`encoder_layers` is for encoder-decoder models. Use `layers` alone.")
    wanted = {"layers": layers, "encoder_layers": layers if encoder_layers is None else encoder_layers}
    chosen = {stack: _choose(wanted[stack], size, stack) for stack, size in depths(teacher.config).items()}
    config = keep_layers(copy.deepcopy(teacher.config), chosen)
    if hasattr(config, "num_decoder_layers") and len(chosen["layers"]) > len(chosen["encoder_layers"]):
        warnings.warn(
            "transformers' own `generate` fails on a T5 whose decoder is deeper than its encoder.", stacklevel=2
        )

    student = new_model_like(teacher, config)
    _copy_ties(teacher, student)
    stacks = _stacks(teacher, student, chosen)
    _refuse_changed_layers(teacher, student, stacks)
    weights = teacher.state_dict()
    # T5 has one relative position bias for a whole stack, which its first block keeps.
    student.load_state_dict({x: weights.get(_teacher_name(x, stacks), weights.get(x)) for x in student.state_dict()})
    if getattr(teacher, "generation_config", None) is not None:
        student.generation_config = copy.deepcopy(teacher.generation_config)
    return student.to(teacher.device).train(teacher.training)


def _stacks(teacher: PreTrainedModel, student: PreTrainedModel, chosen: dict[str, list[int]]) -> dict[str, list[int]]:
    """The lists of layers that the config has resized, each with the teacher's that it keeps. A tower stays whole."""
    found, sizes, towers = {}, depths(teacher.config), tuple(tower_names(student))
    theirs = {name: len(each) for name, each in teacher.named_modules() if isinstance(each, nn.ModuleList)}
    for name, module in student.named_modules():
        stack = "encoder_layers" if "encoder_layers" in chosen and "encoder" in name else "layers"
        if theirs.get(name) == sizes[stack] and len(module) == len(chosen[stack]) and not name.startswith(towers):
            found[f"{name}."] = chosen[stack]
    if not found and teacher.config.model_type != "albert":  # Its layers are all one module.
        raise ValueError(f"Cannot find the layers of a {teacher.config.model_type} model. Choose another student.")
    return found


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
    return f"{prefix}{stacks[prefix][int(index)]}.{rest}".rstrip(".")


def _refuse_changed_layers(teacher: PreTrainedModel, student: PreTrainedModel, stacks: dict[str, list[int]]) -> None:
    """In some architectures a layer's kind or settings follow from its number."""

    def settings(module: nn.Module | None) -> dict[str, object]:
        plain = {name: x for name, x in vars(module or nn.Identity()).items() if isinstance(x, int | float | str)}
        plain |= {name: str(x.shape) for name, x in (module or nn.Identity()).named_parameters(recurse=False)}
        return {name: x for name, x in plain.items() if not _PLACE.fullmatch(name) and "relative_attention" not in name}

    theirs = dict(teacher.named_modules(remove_duplicate=False))
    for name, module in student.named_modules():
        source = theirs.get(_teacher_name(name, stacks))
        is_same = type(source) is type(module) and settings(source) == settings(module)
        is_compared = name.startswith(tuple(stacks)) or isinstance(module, nn.Linear | nn.Embedding)
        if is_compared and not is_same and not name.endswith("relative_attention_bias"):
            raise ValueError(
                f"In a {teacher.config.model_type} model a layer depends on its place, so {name} would not be the "
                "teacher's. Choose layers that keep their numbers, such as 0,1,2."
            )
