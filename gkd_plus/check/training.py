"""Checks of whole training steps, laid out over the ranks as the launcher asks."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from datasets import Dataset
from transformers import PrinterCallback

from ..core._compat import use_one_gpu
from ..core.distributed import full_tensor, reshard, world_size
from ..models.loading.compatibility import describe
from ..models.loading.weights import load_teacher
from ..trainers.gkd import GKDConfig, GKDTrainer
from . import reference
from .bench import Bench, rows
from .parts import Skipped, worst

_RATE = 100.0  # So that the update is far larger than the rounding of 16-bit weights.


def step(bench: Bench, bf16: bool, **options: Any) -> float:
    """The loss and the update of one SGD step on two micro-batches, against plain fp32 autograd on all its rows."""
    data = rows(4 * world_size())
    args = GKDConfig(
        bench.path("run"),
        use_cpu=bench.device.type == "cpu",
        bf16=bf16,
        lmbda=0.0,
        max_steps=1,
        logging_steps=1,  # Trainer averages the loss over the ranks only when it logs.
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=_RATE,
        max_grad_norm=0.0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        teacher_model_init_kwargs={"dtype": torch.bfloat16 if bf16 else torch.float32},
        **options,
    )
    use_one_gpu(args)  # One process checks the first GPU, however many it sees.
    trainer = GKDTrainer(bench.path("adapter"), bench.path("teacher"), args, train_dataset=Dataset.from_list(data))
    trainer.remove_callback(PrinterCallback)
    loss = trainer.train().training_loss
    reshard(trainer.model)
    trained = [full_tensor(p).to(bench.device, copy=True) for p in trainer.model.parameters() if p.requires_grad]

    student = bench.load("adapter")
    start = [p for p in student.parameters() if p.requires_grad]
    logits = [reference.supervised_logits(model, data) for model in (student, bench.load("teacher"))]
    expected = reference.divergence(logits[0], logits[1].detach()).mean()
    gradients = [(before - after) / _RATE for before, after in zip(start, trained, strict=True)]
    return worst(
        [
            reference.relative_error([torch.tensor(loss)], [expected]),
            reference.relative_error(gradients, torch.autograd.grad(expected, start)),
        ]
    )


@torch.no_grad()
def lone_sharded_teacher(bench: Bench, offload: bool) -> float:
    """One process never shards a teacher, so it tries that code in a group of one rank."""
    if bench.device.type not in ("cpu", "cuda"):
        raise Skipped(f"FSDP does not run on {bench.device.type}")
    name, ids = bench.path("teacher"), rows(1)[0]["input_ids"]
    accelerator = SimpleNamespace(device=bench.device)  # A real one would read a launcher's settings for `Trainer`.
    with _group_of_one(bench.device):
        teacher = load_teacher(name, describe(name, {}), {}, True, offload, accelerator)
        logits = teacher(torch.tensor([ids], device=bench.device), use_cache=False).logits[0]
    return reference.relative_error([logits], [reference.logits(bench.load("teacher"), ids)])


@contextmanager
def _group_of_one(device: torch.device) -> Iterator[None]:
    if dist.is_initialized():  # A launcher with one process.
        yield
        return
    dist.init_process_group(dist.get_default_backend_for_device(device), store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
