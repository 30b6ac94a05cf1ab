"""Loads the teacher: whole, sharded over the ranks, or offloaded."""

import math
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, cpu_offload
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.quantizers import AutoQuantizationConfig
from trl.models import prepare_deepspeed

from ...core._compat import outside_student_sharding
from ...core.distributed import has_zero3_weights, is_sharded, note, together, world_size
from . import adapters
from .compatibility import ModelInfo
from .hub import find_file
from .sharding import load_sharded, shard_model

# transformers can widen these checkpoints one weight at a time. From so many ranks on, a shard of that is no larger.
_WIDENED = {"fp8": 2, "mxfp4": 4}


def loading_kwargs(given: dict[str, Any] | str | None, trust_remote_code: bool = False) -> dict[str, Any]:
    """Without nulls, and with `dtype` or the older `torch_dtype`, as a name or a `torch.dtype`, under `dtype`."""
    if given and isinstance(given, str):  # The configs have already parsed any JSON object.
        raise ValueError(f'The options for loading a model must be like {{"dtype": "bfloat16"}}, not {given!r}.')
    options: dict[str, Any] = given if isinstance(given, dict) else {}
    kwargs = {"trust_remote_code": trust_remote_code} | {k: v for k, v in options.items() if v is not None}
    if "torch_dtype" in kwargs:
        kwargs.setdefault("dtype", kwargs.pop("torch_dtype"))
    if isinstance(dtype := kwargs.get("dtype"), str) and dtype != "auto":
        kwargs["dtype"] = getattr(torch, dtype.removeprefix("torch."), None)
        if not isinstance(kwargs["dtype"], torch.dtype):
            raise ValueError(f"Unknown dtype {dtype!r}. Use 'auto', 'bfloat16', 'float16' or 'float32'.")
    if isinstance(quantization := kwargs.get("quantization_config"), dict):
        kwargs["quantization_config"] = AutoQuantizationConfig.from_dict(quantization)
    return kwargs


def inherited_attention(info: ModelInfo, kwargs: dict[str, Any], student_kwargs: dict[str, Any]) -> dict[str, str]:
    """The student's `attn_implementation`, for a teacher that names none and can run it."""
    wanted, dtype = student_kwargs.get("attn_implementation"), teachers_dtype(info.config, kwargs)
    if not isinstance(wanted, str) or "attn_implementation" in kwargs:
        return {}
    try:
        if "flash" in wanted and dtype == torch.float32:
            raise ValueError("flash attention needs a 16-bit `dtype`")
        skeleton(info.config, dtype=dtype, attn_implementation=wanted, trust_remote_code=kwargs["trust_remote_code"])
    except (ValueError, ImportError) as error:
        note(f"The teacher keeps its default attention, since it cannot use the student's `{wanted}`: {error}")
        return {}
    return {"attn_implementation": wanted}


def skeleton(config: PreTrainedConfig, sees: bool = False, **options: object) -> PreTrainedModel:
    """A language model with no weights, on the meta device. With `sees` it has its vision tower in any case."""
    with outside_student_sharding(), torch.device("meta"):
        return _auto_class(config, sees).from_config(deepcopy(config), **options)


def random_model(config: PreTrainedConfig) -> PreTrainedModel:
    """On the CPU, in fp32. It leaves the run's random numbers as they were."""
    with outside_student_sharding(), torch.random.fork_rng(devices=[]):
        return _auto_class(config).from_config(config, dtype=torch.float32).eval()


def teachers_dtype(config: PreTrainedConfig, kwargs: dict[str, Any]) -> torch.dtype:
    dtype = kwargs.get("dtype", "auto")
    return (config.dtype or torch.float32) if dtype == "auto" else dtype


def _auto_class(config: PreTrainedConfig, sees: bool = False) -> type[AutoModelForCausalLM]:
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    multimodal = (
        type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return AutoModelForImageTextToText if multimodal or sees else AutoModelForCausalLM


def should_shard(
    teacher: str | PreTrainedModel | None,
    info: ModelInfo,
    kwargs: dict[str, Any],
    sharding: str,
    offload: bool,
    student_sharded: bool,
) -> bool:
    """Resolve `teacher_sharding`, and refuse what cannot work. A `teacher` of None is a copy of the student."""
    if isinstance(teacher, nn.Module) and is_sharded(teacher):
        if sharding == "replicate" or offload:
            raise ValueError(
                "The teacher was already sharded when it was loaded, so `teacher_sharding='replicate'` and "
                "`teacher_offload` cannot apply. Pass the teacher's name instead of a loaded model."
            )
        return True
    quantized = "quantization_config" in kwargs or getattr(info.config, "quantization_config", None) is not None
    least_ranks = _WIDENED.get(_stored_method(info.config)) if isinstance(teacher, str) else None
    if quantized and not least_ranks and (sharding == "shard" or offload):
        raise ValueError(
            "A quantized teacher can be sharded or offloaded only from an FP8 or MXFP4 checkpoint. Use "
            "`teacher_sharding='replicate'` without `teacher_offload`, or load it unquantized: sharded bf16 is as "
            "small as 4-bit from 4 ranks on."
        )
    if world_size() == 1:
        return False
    if sharding == "replicate" and offload:
        raise ValueError("`teacher_offload` keeps shards in host memory. Use it with `teacher_sharding='shard'`.")
    if (
        sharding == "auto"
        and student_sharded
        and quantized
        and not offload
        and world_size() < (least_ranks or math.inf)
    ):
        advice = "On so few ranks its shards would be larger." if least_ranks else "Load it unquantized to shard it."
        note(f"The teacher is quantized, so each rank holds all of it. {advice}")
        return False
    shard = sharding == "shard" or (sharding == "auto" and student_sharded)
    if (shard or offload) and isinstance(teacher, str) and find_file(teacher, adapters.CONFIG, kwargs):
        raise ValueError("An adapter cannot be loaded sharded. Merge it, or use `teacher_sharding='replicate'`.")
    return shard or offload


def _stored_method(config: PreTrainedConfig) -> str:
    return dict(getattr(config, "quantization_config", None) or {}).get("quant_method", "")


def _widening(config: PreTrainedConfig) -> dict[str, Any]:
    """FSDP cannot cut a quantized weight, and the kernels for one want all of it on the device."""
    if (method := _stored_method(config)) not in _WIDENED:
        return {}
    note(f"The teacher's {method.upper()} weights are widened as they load, so that they can be sharded or offloaded.")
    return {"quantization_config": AutoQuantizationConfig.from_dict(config.quantization_config | {"dequantize": True})}


def load_teacher(
    teacher: str | PreTrainedModel,
    info: ModelInfo,
    kwargs: dict[str, Any],
    shard: bool,
    offload: bool,
    accelerator: Accelerator,
) -> nn.Module:
    device = accelerator.device
    if isinstance(teacher, str):
        load = partial(load_every_weight, _auto_class(info.config, info.image_inputs is not None))
        kwargs = kwargs | _widening(info.config) if shard or offload else kwargs
        with outside_student_sharding():
            if shard:
                vocab = info.config.get_text_config(decoder=True).vocab_size
                return load_sharded(partial(load, teacher), kwargs, vocab, offload, device).eval()
            with together():
                kwargs = {"device_map": {"": "cpu" if offload else device}} | kwargs
                adapter = adapters.find_adapter(teacher, kwargs)
                teacher = adapter.load(load, trainable=False) if adapter else load(teacher, **kwargs)
    elif has_zero3_weights(teacher):
        # Loaded under the student's ZeRO-3 settings: its shards are DeepSpeed's, and need DeepSpeed's hooks.
        return prepare_deepspeed(teacher, accelerator).module.eval()
    teacher.eval()
    if is_sharded(teacher):
        return teacher
    if shard:
        return shard_model(teacher, offload, device)
    if offload:
        # A launcher's CPU has an index, to which accelerate would copy the weights as plain tensors.
        return cpu_offload(teacher.cpu(), torch.device("cpu") if device.type == "cpu" else device)
    placed = getattr(teacher, "is_quantized", False) or len(set(getattr(teacher, "hf_device_map", {}).values())) > 1
    return teacher if placed else teacher.to(device)


def load_every_weight(auto_class: type[AutoModelForCausalLM], name: str, **kwargs: Any) -> PreTrainedModel:
    """transformers itself fills a weight that it cannot find with random numbers, and only logs that."""
    model, report = auto_class.from_pretrained(name, **kwargs | {"output_loading_info": True})
    if missing := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise ValueError(
            f"The teacher {name} lacks {len(missing)} of the weights of a {type(model).__name__}, such as "
            f"{missing[:3]}, so it would be partly random. Name a whole checkpoint of such a model. If its "
            "weights only have other names, give a `key_mapping` in `teacher_model_init_kwargs`."
        )
    return model
