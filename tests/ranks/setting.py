"""What every scenario builds its trainer with, and reports."""

import random
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from gkd_plus.core.distributed import rank, reshard, world_size
from tests import tiny
from tests.tiny import chats, logged, weights


@dataclass
class Setting:
    zoo: Path
    folder: Path
    layout: str = "single"

    def args(self, rows=4, **options):
        """`rows` is the size of a micro-batch over all ranks."""
        base = tiny.SGD | {"max_steps": -1, "num_train_epochs": 1, "learning_rate": 0.2}
        base |= {"per_device_train_batch_size": rows // world_size(), "per_device_eval_batch_size": 4 // world_size()}
        if self.layout.startswith("zero"):
            zero = {"stage": int(self.layout[-1])}
            for name in (
                "param_persistence_threshold",
                "max_reuse_distance",
                "max_live_parameters",
                "prefetch_bucket_size",
            ):
                zero[f"stage3_{name}"] = 0  # Otherwise a tiny model stays whole.
            zero |= {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
            auto = dict.fromkeys(
                ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
            )
            base["deepspeed"] = {"zero_optimization": zero, "zero_allow_untested_optimizer": True, **auto}
        return base | options

    def gkd(self, student="student", teacher="teacher", data=None, trainer=None, rows=4, **options):
        extra = {"eval_dataset": chats(5, seed=1)} | (trainer or {})
        built = tiny.gkd(
            self.zoo, self.folder, student, teacher, data or chats(13), extra, **self.args(rows, **options)
        )
        built.generation_config.eos_token_id = list(range(2, tiny.VOCAB, 4))  # Rows then stop at different steps.
        return built

    def lora(self, **options):
        return {"peft_config": tiny.lora(**options)}


def same_start(model):
    """A new adapter's weights depend on how much randomness loading used, so every layout gets the same ones here."""
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            zero3 = hasattr(parameter, "ds_id")
            with sys.modules["deepspeed"].zero.GatheredParameters([parameter], 0) if zero3 else nullcontext():
                generator = torch.Generator().manual_seed(len(name))
                parameter.data.copy_(0.2 * torch.randn(parameter.shape, generator=generator))


def outcome(trainer, evaluate=True):
    same_start(trainer.model)
    before = weights(trainer.model)
    random.seed(rank())
    trainer.train()
    reshard(trainer.model)
    after = weights(trainer.model)
    result = {"update": torch.cat([(after[name] - before[name]).flatten() for name in sorted(before)])}
    result |= {key: logged(trainer, key) for key in ("loss", "divergence", "entropy", "completion_length")}
    if evaluate:
        timing = ("runtime", "per_second", "_time", "epoch")
        result |= {key: value for key, value in trainer.evaluate().items() if not key.endswith(timing)}
    return result


def held_share(model):
    """The share of a model's parameters that this rank holds right now."""
    held = whole = 0
    for p in model.parameters():
        local = p.to_local() if isinstance(p, DTensor) else p
        held += local.numel() + (p.ds_tensor.numel() if hasattr(p, "ds_id") else 0)
        whole += getattr(p, "ds_numel", p.numel())
    return held / whole
