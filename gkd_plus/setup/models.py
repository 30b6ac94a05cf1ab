"""Loads the two models that a `Plan` describes."""

from functools import partial
from pathlib import Path

from accelerate import Accelerator
from peft import LoraConfig, PeftModel
from transformers import AutoModelForSeq2SeqLM, BitsAndBytesConfig, PreTrainedModel, set_seed

from .._compat import create_model_from_path, keep_quantized_layout
from ..distributed import gathered, is_sharded, note, world_size
from ..models.dropout import turn_dropout_off
from ..models.tying import untie_replaced_layers
from ..teachers.absent import NoTeacher
from ..teachers.adapters import find_adapter
from ..teachers.cached import CachedTeacher
from ..teachers.identity import is_checkpoint
from ..teachers.loading import load_teacher
from ..teachers.local import AdapterOff, LocalTeacher
from ..types import Teacher
from .launch import student_is_sharded, uses_fsdp, uses_zero3
from .layouts import choose_layout
from .plan import ModelSource, Plan


def load_student(
    plan: Plan, model: ModelSource, quantization_config: BitsAndBytesConfig | None = None
) -> PreTrainedModel:
    if plan.args.torch_compile:
        note("`torch_compile` is turned off: compiled code would skip the hooks through which the loss reads the head.")
        plan.args.torch_compile, plan.args.torch_compile_backend, plan.args.torch_compile_mode = False, "no", None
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
    architecture = AutoModelForSeq2SeqLM if plan.student.config.is_encoder_decoder else None
    load, adapter = partial(create_model_from_path, architecture=architecture), find_adapter(name, kwargs)
    return adapter.load(load, trainable=True) if adapter else load(name, **kwargs)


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


def build_teacher(plan: Plan, student: PreTrainedModel, accelerator: Accelerator) -> Teacher:
    if isinstance(plan.teacher_source, Teacher):
        return plan.teacher_source
    if plan.args.teacher_cache_dir:
        return CachedTeacher(Path(plan.args.teacher_cache_dir), accelerator.device)
    if plan.teacher is None:
        return NoTeacher()
    if _is_students_base(plan, student):
        note("The teacher is the student's base model, so it runs as the student with the adapter off.")
        return LocalTeacher(AdapterOff(student), choose_layout(plan, student, "teacher"), accelerator.autocast)
    return load_local_teacher(plan, accelerator)


def load_local_teacher(plan: Plan, accelerator: Accelerator) -> LocalTeacher:
    assert plan.teacher is not None
    sharding = plan.shard_teacher, plan.args.teacher_offload
    model = load_teacher(plan.teacher_source, plan.teacher, plan.teacher_kwargs, *sharding, accelerator)
    keep_quantized_layout(model)
    return LocalTeacher(model, choose_layout(plan, model, "teacher"), accelerator.autocast)


def _is_students_base(plan: Plan, student: PreTrainedModel) -> bool:
    source = plan.teacher_source
    configs = student.peft_config.values() if isinstance(student, PeftModel) else ()
    # PiSSA and its kin rewrite the base weights, and trained biases stay on when the adapter is off.
    untouched = bool(configs) and all(
        isinstance(c, LoraConfig)
        and c.bias == "none"
        and c.init_lora_weights in (True, False, "gaussian")
        and not c.layer_replication
        for c in configs
    )
    if not isinstance(source, str):
        same = any(source is module for module in student.modules())
        if same and not untouched:
            raise ValueError("The teacher is the very model that is being trained. Load a second copy as the teacher.")
        return same
    if not untouched or plan.teacher is None:
        return False
    base, kwargs = student.get_base_model(), plan.teacher_kwargs
    # Only if we have loaded both from one place, in one way, are their quantized weights known to be equal.
    loaded_alike = plan.student_is_named and all(
        kwargs.get(key) == plan.student_kwargs.get(key) for key in ("revision", "subfolder", "quantization_config")
    )
    could_be = (
        source == base.config.name_or_path
        and not any(
            p.requires_grad for n, p in base.named_parameters() if "lora_" not in n and "modules_to_save" not in n
        )
        and getattr(base, "is_quantized", False) == ("quantization_config" in kwargs)
        and kwargs.get("dtype", "auto") in ("auto", base.dtype)
        and not plan.args.teacher_offload
        and plan.shard_teacher == (world_size() > 1 and (student_is_sharded(plan.args) or is_sharded(student)))
    )
    # Under FSDP, only the first rank may hold the weights yet.
    return could_be and gathered([is_checkpoint(base, source, kwargs, plan.teacher.config, loaded_alike)])[0]
