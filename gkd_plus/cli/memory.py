"""Estimates the memory of one rank from the models' configs."""

from dataclasses import dataclass
from typing import Any

import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from .._compat import outside_student_sharding
from ..losses.single_pass import GPU_BLOCK_BYTES
from ..models.shrink import depths


@dataclass(frozen=True)
class Size:
    parameters: int
    trainable: int
    head: int
    layers: int
    width: int
    kv_width: int
    bytes_each: float

    @property
    def weights(self) -> float:
        return self.parameters * self.bytes_each

    @property
    def live(self) -> float:
        """What a sharded model has gathered at once: its head and two layers."""
        return (self.head + 2 * self.parameters / self.layers) * max(self.bytes_each, 2)


def measure(config: Any, kwargs: dict[str, Any], peft_config: Any = None) -> Size:
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with outside_student_sharding(), torch.device("meta"):
        model = auto.from_config(config, trust_remote_code=kwargs.get("trust_remote_code", False))
        parameters = trainable = model.num_parameters()
        if peft_config is not None:
            trainable = get_peft_model(model, peft_config).get_nb_trainable_parameters()[0]
    text, dtype = config.get_text_config(decoder=True), kwargs.get("dtype", "auto")
    each = float(((config.dtype or torch.float32) if dtype == "auto" else dtype).itemsize)
    if (quantization := kwargs.get("quantization_config")) is not None:
        each = 1.05 if getattr(quantization, "load_in_8bit", False) else 0.6  # With scales and unquantized embeddings.
    shared = (
        (getattr(text, "num_key_value_heads", None) or 1) / text.num_attention_heads
        if hasattr(text, "num_key_value_heads")
        else 1
    )
    layers, width = sum(depths(config).values()), text.hidden_size
    return Size(parameters, trainable, text.vocab_size * width, layers, width, int(width * shared), each)


def estimate(
    student: Size, teacher: Size | None, ranks: int, tokens: int, sampled_tokens: int, checkpointing: bool
) -> dict[str, dict[str, float]]:
    """GiB a rank for each layout. `tokens` is a micro-batch's, and `sampled_tokens` the KV cache's."""
    gradients, adam = student.trainable * 4, student.trainable * (8 if student.bytes_each == 4 else 12)
    per_layer = 34 * student.width  # Bytes that a 16-bit transformer layer keeps of one token for its backward pass.
    activations = tokens * (
        student.layers * 2 * student.width + per_layer if checkpointing else student.layers * per_layer
    )
    head_gradient = student.head * 8 if student.trainable == student.parameters else 0
    training = activations + GPU_BLOCK_BYTES + head_gradient
    # Sampling holds a whole 16-bit copy of the student and its KV cache, but never at the same time as activations.
    sampling = (student.parameters * 2 + sampled_tokens * student.layers * student.kv_width * 4) * bool(sampled_tokens)
    whole, sharded = (
        (teacher.weights, min(teacher.weights, teacher.weights / ranks + teacher.live)) if teacher else (0, 0)
    )
    zero3 = (student.weights + gradients) / ranks + student.live * (ranks > 1)
    layouts = {
        "ddp": (student.weights + gradients + adam, whole),
        "ddp, teacher sharded": (student.weights + gradients + adam, sharded),
        "zero2, teacher sharded": (student.weights + (gradients + adam) / ranks, sharded),
        "zero3 or fsdp2": (zero3 + adam / ranks, sharded),
        "zero3_offload, teacher offloaded": (student.live, teacher.live if teacher else 0),
    }
    rows = {
        name: {"student": ours, "teacher": theirs, "working": max(training, sampling)}
        for name, (ours, theirs) in layouts.items()
    }
    return {name: {k: v / 2**30 for k, v in (row | {"total": sum(row.values())}).items()} for name, row in rows.items()}
