"""Estimates the memory of one rank from the models' configs."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import PeftConfig, get_peft_model
from transformers import PreTrainedConfig

from ..losses.single_pass import GPU_BLOCK_BYTES
from ..models.shrink import depths
from ..setup.options import TokenOptions
from ..teachers.loading import skeleton


@dataclass(frozen=True)
class Size:
    parameters: int
    trainable: int
    head: int  # The parameters of the head, and as many of the embeddings.
    tied: bool
    layers: int
    width: int
    kv_width: int
    bytes_each: float

    @property
    def adapted(self) -> bool:
        return self.trainable != self.parameters

    @property
    def weights(self) -> float:
        return self.parameters * self.bytes_each

    @property
    def live(self) -> float:
        """What a sharded model has gathered at once: its head and two layers."""
        return (self.head + 2 * self.parameters / self.layers) * max(self.bytes_each, 2)


@dataclass(frozen=True)
class Work:
    """One rank's share of a step."""

    tokens: int  # In a micro-batch.
    sampled_tokens: int  # In the KV cache. 0 if the student does not sample.
    checkpointing: bool
    step_tokens: int  # In all of a step's micro-batches.
    tokens_at_once: int = TokenOptions.teacher_tokens_at_once

    @property
    def accumulates(self) -> bool:
        return self.step_tokens > self.tokens


def measure(config: PreTrainedConfig, kwargs: dict[str, Any], peft_config: PeftConfig | None = None) -> Size:
    model = skeleton(config, trust_remote_code=kwargs.get("trust_remote_code", False))
    parameters = trainable = model.num_parameters()
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    if peft_config is not None:
        with torch.device("meta"):
            trainable = get_peft_model(model, peft_config).get_nb_trainable_parameters()[0]
    text, dtype = config.get_text_config(decoder=True), kwargs.get("dtype", "auto")
    each = float(((config.dtype or torch.float32) if dtype == "auto" else dtype).itemsize)
    if (quantization := kwargs.get("quantization_config")) is not None:
        each = 1.05 if getattr(quantization, "load_in_8bit", False) else 0.6  # With scales and unquantized embeddings.
    kv_share = 1.0
    if hasattr(text, "num_key_value_heads"):
        kv_share = (text.num_key_value_heads or 1) / text.num_attention_heads
    layers, width = sum(depths(config).values()), text.hidden_size
    return Size(parameters, trainable, text.vocab_size * width, tied, layers, width, int(width * kv_share), each)


def as_one(teachers: list[Size]) -> Size | None:
    """Several teachers hold all their weights and all their heads at once."""
    if not teachers:
        return None
    parameters = sum(each.parameters for each in teachers)
    head, layers = sum(each.head for each in teachers), sum(each.layers for each in teachers)
    each_weight = sum(each.weights for each in teachers) / parameters
    return replace(teachers[0], parameters=parameters, bytes_each=each_weight, head=head, layers=layers)


def estimate(student: Size, teacher: Size | None, ranks: int, work: Work) -> dict[str, dict[str, float]]:
    """GiB a rank for each layout, computing in 16 bits. `benchmarks/memory.py` compares it with measured peaks."""
    whole_teacher = teacher.weights if teacher else 0
    live_teacher = teacher.live if teacher else 0
    sharded_teacher = min(whole_teacher, whole_teacher / ranks + live_teacher)
    trainable, live = student.trainable, student.live * (ranks > 1)
    frozen = student.weights if student.adapted else 0

    # DDP trains in the weights' own dtype, which for an adapter is fp32. It holds them, two moments and a bucket.
    own_bytes = 4 if student.adapted else student.bytes_each
    ddp = frozen + trainable * own_bytes * (3 + (ranks > 1))
    ddp_gradients = trainable * own_bytes
    # DeepSpeed holds 16-bit weights and gradients. For the update it has fp32 weights, gradients and two moments.
    half_weights = student.parameters * min(student.bytes_each, 2)
    zero = trainable * (2 + 12) / ranks
    zero_update = trainable * 4 / ranks
    # FSDP2 keeps what it trains in fp32. Between micro-batches it does not reduce the gradients, so they stay whole.
    fsdp = (frozen + trainable * 12) / ranks + live
    fsdp_gradients = trainable * (4 / ranks + 2 * work.accumulates)

    shared, gathered = _sampling(student, work, sharded=False), _sampling(student, work, sharded=True)
    training = _training(student, work)
    # A sharded teacher scores ahead, while the student has no activations.
    states, scoring = _scoring_ahead(teacher, work)
    before_sharded, before_whole = max(scoring, gathered), max(scoring, shared)  # Before the first micro-batch.
    sharded_teacher, live_teacher = sharded_teacher + states, live_teacher + states
    layouts = {
        "ddp": (ddp, whole_teacher, max(training + ddp_gradients, shared)),
        "ddp, teacher sharded": (ddp, sharded_teacher, max(training + ddp_gradients, before_whole)),
        "zero2, teacher sharded": (half_weights + zero, sharded_teacher, max(training, zero_update, before_whole)),
        "zero3": (half_weights / ranks + zero + live, sharded_teacher, max(training, zero_update, before_sharded)),
        "fsdp2": (fsdp, sharded_teacher, max(training + fsdp_gradients, before_sharded)),
        "zero3_offload, teacher offloaded": (student.live, live_teacher, max(training, before_sharded)),
    }
    parts = ("student", "teacher", "working", "total")
    return {
        name: {part: size / 2**30 for part, size in zip(parts, (*sizes, sum(sizes)), strict=True)}
        for name, sizes in layouts.items()
    }


def _training(student: Size, work: Work) -> float:
    """The bytes of a micro-batch's activations and its loss."""
    per_layer = (120 if student.adapted else 70) * student.width  # What a layer keeps of a token for the backward pass.
    kept = student.layers * 2 * student.width + per_layer if work.checkpointing else student.layers * per_layer
    logits = min(GPU_BLOCK_BYTES, work.tokens * student.head / student.width * 4)
    head_gradient = 0 if student.adapted else student.head * 8
    return work.tokens * kept + logits + head_gradient


def _scoring_ahead(teacher: Size | None, work: Work) -> tuple[float, float]:
    """The bytes of a step's final hidden states, and of one pass's activations with the copy of the head."""
    if teacher is None or not (work.accumulates and work.tokens_at_once):
        return 0, 0
    one_layer = min(work.step_tokens, work.tokens_at_once) * teacher.width * 30
    return work.step_tokens * teacher.width * 2, one_layer + teacher.head * 2


def _sampling(student: Size, work: Work, sharded: bool) -> float:
    """The bytes of the copy that samples, and of its KV cache. They never exist at the same time as activations."""
    if not work.sampled_tokens:
        return 0
    cache = work.sampled_tokens * student.layers * student.kv_width * 4
    embeddings = student.head * (1 if student.tied else 2)
    if sharded:  # FSDP2 hands over the embeddings in fp32.
        return student.parameters * 2 + (0 if student.adapted else student.head * 4) + cache
    copied = student.adapted or student.bytes_each == 4  # Unchanged 16-bit weights are shared.
    return (student.parameters - embeddings) * 2 * copied + cache
