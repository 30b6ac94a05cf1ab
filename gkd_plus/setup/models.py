"""Loads the student that a `Plan` describes."""

from functools import partial
from pathlib import Path

from peft import PeftConfig
from transformers import (
    MODEL_MAPPING,
    AutoModelForSeq2SeqLM,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    set_seed,
)

from .._compat import create_model_from_path, keep_quantized_layout
from ..distributed import world_size
from ..models.dropout import turn_dropout_off
from ..models.tying import untie_replaced_layers
from ..teachers.adapters import find_adapter
from .launch import uses_fsdp, uses_zero3
from .plan import Plan
from .teacher_plan import ModelSource
from .vision import sparing_the_tower


def load_student(
    plan: Plan, model: ModelSource, quantization_config: BitsAndBytesConfig | None = None
) -> PreTrainedModel:
    set_seed(plan.args.seed)
    if not isinstance(model, str | Path):
        return model
    if quantization_config is not None:
        plan.student_kwargs["quantization_config"] = quantization_config
    kwargs, name = dict(plan.student_kwargs), str(model)
    if world_size() > 1 or plan.args.use_cpu:
        kwargs.setdefault("device_map", None)
    if uses_zero3(plan.args):  # transformers refuses a map here, and puts a quantized model on this rank's GPU anyway.
        kwargs["device_map"] = None
        _import_inner_models(plan.student.config)
    architecture = AutoModelForSeq2SeqLM if plan.student.config.is_encoder_decoder else None
    load, adapter = partial(create_model_from_path, architecture=architecture), find_adapter(name, kwargs)
    return adapter.load(load, trainable=True) if adapter else load(name, **kwargs)


def _import_inner_models(config: PreTrainedConfig) -> None:
    """ZeRO-3 undoes the decorators of a class that is first imported while it builds a model. Teachers need them."""
    for name in config.sub_configs:
        MODEL_MAPPING.get(type(getattr(config, name, None)), None)


def adapter_config(plan: Plan, student: PreTrainedModel, config: PeftConfig | None) -> PeftConfig | None:
    return config if plan.student.eyes is None or plan.args.lora_vision_tower else sparing_the_tower(config, student)


def ready_student(plan: Plan, student: PreTrainedModel) -> None:
    """For a student that has its adapter, if it gets one."""
    if plan.generation is not None and plan.generation.disable_dropout:
        turn_dropout_off(student)
    own, stop_ids = student.generation_config.eos_token_id, plan.compatibility.stop_ids
    if [own] != stop_ids:  # A single id stays a number.
        student.generation_config.eos_token_id = stop_ids or None
    if uses_fsdp(plan.args):
        untie_replaced_layers(student)
    keep_quantized_layout(student)
