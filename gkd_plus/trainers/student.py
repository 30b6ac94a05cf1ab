"""Loads the student that a `Plan` describes."""

import copy
import json
from functools import partial
from pathlib import Path

from peft import PeftConfig, PeftModel
from transformers import (
    MODEL_MAPPING,
    AutoModelForSeq2SeqLM,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    set_seed,
)

from ..config.plan import Plan
from ..config.teacher_entries import ModelSource
from ..core._compat import create_model_from_path, keep_quantized_layout
from ..core.data_rules import FIRST
from ..core.distributed import note, world_size
from ..core.launch import uses_fsdp, uses_zero3
from ..models.dropout import turn_dropout_off
from ..models.loading.adapters import CONFIG, find_adapter
from ..models.loading.compatibility import processor_files
from ..models.loading.overwriting import refuse_to_overwrite_base
from ..models.tying import untie_replaced_layers
from ..runs.integrity import checkpoints
from ..runs.publishing import Export
from ..runs.record import rules_of_checkpoint
from ..vision.processors import sparing_the_tower


def load_student(
    plan: Plan, model: ModelSource, quantization_config: BitsAndBytesConfig | None = None
) -> PreTrainedModel:
    if world_size() % (size := plan.args.sequence_parallel_size):  # The plan leaves this open, for `inspect`.
        raise ValueError(f"`sequence_parallel_size` is {size}, and must divide the number of ranks, {world_size()}.")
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
    if config is not None or isinstance(student, PeftModel):
        refuse_to_overwrite_base(plan.args.output_dir, student.config.name_or_path)
    elif plan.args.save_merged_model:
        note("`save_merged_model` has no effect without an adapter.")
    if config is not None and plan.must_learn_to_stop:
        config = _training_the_head(plan, student, config)
    return (
        config
        if plan.student.image_inputs is None or plan.args.lora_vision_tower
        else sparing_the_tower(config, student)
    )


def _training_the_head(plan: Plan, student: PreTrainedModel, config: PeftConfig) -> PeftConfig:
    """A base model's head has never been taught the token that ends a turn, and an adapter alone cannot teach it."""
    head, embeddings = student.get_output_embeddings(), student.get_input_embeddings()
    names = {module: name.rpartition(".")[2] for name, module in student.named_modules()}
    chosen = [getattr(config, each, None) for each in ("modules_to_save", "target_modules", "trainable_token_indices")]
    is_trained = names[head] in str(chosen) or getattr(config, "ensure_weight_tying", False)
    if is_trained or not hasattr(config, "modules_to_save") or _began_with_frozen_head(plan):
        return config
    config = copy.deepcopy(config)
    if getattr(plan.args, "use_vllm", False) and student.config.tie_word_embeddings:  # vLLM holds the two as one.
        head, config.ensure_weight_tying = embeddings, True
    config.modules_to_save = [*(config.modules_to_save or ()), names[head]]
    note(f"`{names[head]}` is trained beside the adapter, so that the student can learn to end its turn.")
    return config


def _began_with_frozen_head(plan: Plan) -> bool:
    """Whether the run may resume from a checkpoint of an earlier release that has no head."""
    named = plan.args.resume_from_checkpoint
    saved = [Path(named)] if isinstance(named, str) and Path(named).is_dir() else checkpoints(plan.args.output_dir)
    if named is False or not saved or rules_of_checkpoint(saved[0]) != FIRST or not (saved[0] / CONFIG).is_file():
        return False
    if is_frozen := not json.loads((saved[0] / CONFIG).read_bytes()).get("modules_to_save"):
        note(f"The head stays frozen, as in {saved[0]}. In another `output_dir` it would learn the end of a turn.")
    return is_frozen


def export_of(plan: Plan) -> Export:
    has_new_stop = bool(set(plan.compatibility.stop_ids) - set(plan.own_stop_ids)) and plan.has_turns
    metrics, files = (
        [each.name for each in plan.metrics],
        {} if plan.student.image_inputs else processor_files(plan.student),
    )
    teaches = plan.generates or plan.args.distill_weight or plan.args.hidden_weight or plan.args.terms
    teachers = " and ".join(source.name for source in plan.sources if teaches) or None
    return Export(plan.student.name, teachers, metrics, plan.uses_cache, has_new_stop, files)


def refuse_for_vllm(plan: Plan, peft_config: PeftConfig | None) -> None:
    copied = {"lm_head", "embed_tokens"} & set(getattr(peft_config, "modules_to_save", None) or ())
    is_shared = getattr(peft_config, "ensure_weight_tying", False)
    if plan.args.use_vllm and copied and plan.student.config.tie_word_embeddings and not is_shared:
        raise ValueError(
            f"`modules_to_save` trains {sorted(copied)} apart from the layer that it is tied to, and vLLM holds the "
            "two as one tensor. Drop `use_vllm`, or train one shared copy: "
            "`LoraConfig(modules_to_save=['embed_tokens'], ensure_weight_tying=True)`."
        )


def ready_student(plan: Plan, student: PreTrainedModel) -> None:
    """For a student that has its adapter, if it gets one."""
    if plan.generation is not None and plan.generation.disable_dropout:
        turn_dropout_off(student)
    if hasattr(plan.student.tokenizer, "tgt_lang"):
        student.generation_config.forced_bos_token_id = plan.student.generation_config.forced_bos_token_id
    own, stop_ids = student.generation_config.eos_token_id, plan.compatibility.stop_ids
    if [own] != stop_ids:  # A single id stays a number.
        student.generation_config.eos_token_id = stop_ids or None
    if uses_fsdp(plan.args):
        untie_replaced_layers(student)
    keep_quantized_layout(student)
