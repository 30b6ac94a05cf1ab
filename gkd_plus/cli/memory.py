"""Computes the memory of one rank from the models' configs. Activations are left to `micro_batch_tokens: auto`."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import PeftConfig, get_peft_model
from transformers import PreTrainedConfig

from ..losses.single_pass import GPU_BLOCK_BYTES
from ..models.loading.weights import skeleton
from ..models.shrink import depths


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
    step_tokens: int  # In all of a step's micro-batches.
    most_kept: float = 0  # The bytes that the copy which samples, and also its cache, may keep through a step.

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
    """GiB a rank for each layout, in 16 bits, without activations. `benchmarks/memory.py` measures the same."""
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

    loss = min(GPU_BLOCK_BYTES, work.tokens * student.head / student.width * 4)
    loss += 0 if student.adapted else student.head * 8  # The head's gradient.
    if teacher is not None and work.accumulates:  # The final hidden states of a step that was scored ahead.
        loss += work.step_tokens * teacher.width * 2

    def working(updating: float, sharded: bool) -> float:
        """Sampling and training take turns, but what is small enough stays from one sampling to the next."""
        sampling = _sampling(student, work, sharded)
        return max(sum(sampling), updating + sum(size for size in sampling if size <= work.most_kept))

    on_ddp, on_zero = working(loss + ddp_gradients, False), max(loss, zero_update)
    layouts = {
        "ddp": (ddp, whole_teacher, on_ddp),
        "ddp, teacher sharded": (ddp, sharded_teacher, on_ddp),
        "zero2, teacher sharded": (half_weights + zero, sharded_teacher, working(on_zero, False)),
        "zero3": (half_weights / ranks + zero + live, sharded_teacher, working(on_zero, True)),
        "fsdp2": (fsdp, sharded_teacher, working(loss + fsdp_gradients, True)),
        "zero3_offload, teacher offloaded": (student.live, live_teacher, working(loss, True)),
    }
    parts = ("student", "teacher", "working", "total")
    return {
        name: {part: size / 2**30 for part, size in zip(parts, (*sizes, sum(sizes)), strict=True)}
        for name, sizes in layouts.items()
    }


def _sampling(student: Size, work: Work, sharded: bool) -> tuple[float, float]:
    """The bytes of the copy that samples, and of its KV cache."""
    if not work.sampled_tokens:
        return 0, 0
    cache = work.sampled_tokens * student.layers * student.kv_width * 4
    embeddings = student.head * (1 if student.tied else 2)
    if sharded:  # FSDP2 hands over the embeddings in fp32.
        return student.parameters * 2 + (0 if student.adapted else student.head * 4), cache
    copied = student.adapted or student.bytes_each == 4  # Unchanged 16-bit weights are shared.
    return (student.parameters - embeddings) * 2 * copied, cache
