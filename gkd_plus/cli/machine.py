"""The machine that a recipe is written for, and how a run fits on it."""

from dataclasses import dataclass

import psutil
import torch

from ..core.device_memory import most_kept
from .memory import Size, Work, estimate

ROWS_A_STEP = 16
_USABLE = 0.7  # Of the memory. The rest is for activations, buffers and fragmentation.
_SHORT_ROW, _ROOMY = 1024, 8  # Tokens, and spare memory as a multiple of the student's weights.
# For several GPUs, quickest first: the estimate's layout, its accelerate config, and the options that it needs.
_SEVERAL: list[tuple[str, str | None, dict[str, str | bool]]] = [
    ("ddp", "ddp", {}),
    ("ddp, teacher sharded", "ddp", {"teacher_sharding": "shard"}),
    ("zero3", "zero3", {}),
    ("zero3_offload, teacher offloaded", "zero3_offload", {"teacher_offload": True}),
]


@dataclass(frozen=True)
class Machine:
    kind: str  # `cuda`, `mps`, `cpu` and so on.
    count: int
    gib: float  # Of each device.
    has_bf16: bool

    @classmethod
    def here(cls) -> "Machine":
        if torch.cuda.is_available():
            cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
            return cls("cuda", len(cards), min(c.total_memory for c in cards) / 2**30, min(c.major for c in cards) >= 8)
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return cls(accelerator.type if accelerator else "cpu", 1, psutil.virtual_memory().total / 2**30, False)

    @property
    def most_kept(self) -> float:
        """The most bytes that sampling keeps here by default, for its weights and again for its cache."""
        return most_kept(self.gib * 2**30, self.gib * 2**30) if self.kind == "cuda" else 0

    def __str__(self) -> str:
        name = "a CPU" if self.kind == "cpu" else f"{self.count} GPU{'s' * (self.count > 1)}"
        return f"{name} with {self.gib:.0f} GiB{' each' * (self.count > 1)}"


@dataclass(frozen=True)
class Fit:
    launcher: str | None  # The name of an accelerate config.
    options: dict[str, str | bool]
    rows: int  # In a step, on each device.
    checkpointing: bool
    gib: float
    fits: bool


def fit(machine: Machine, student: Size, teacher: Size, length: int) -> Fit:
    """The quickest layout that fits, or else the most frugal one."""
    layouts = _SEVERAL if machine.count > 1 else [("ddp", None, {})]
    if machine.count == 1 and machine.kind == "cuda":
        layouts = [*layouts, ("ddp", None, {"teacher_offload": True})]
    rows = max(1, ROWS_A_STEP // machine.count)
    work = Work(length, rows * length, rows * length, machine.most_kept)
    for layout, launcher, options in layouts:
        parts = estimate(student, teacher, machine.count, work)[layout]
        if options.get("teacher_offload"):
            parts["teacher"] = teacher.live / 2**30
        gib = parts["student"] + parts["teacher"] + parts["working"] * (1 if machine.has_bf16 else 2)
        # `auto` can make a micro-batch as small as one row, so only long rows or little room call for checkpointing.
        is_roomy = length <= _SHORT_ROW and (machine.gib - gib) * 2**30 >= _ROOMY * student.weights
        found = Fit(launcher, dict(options), rows, not is_roomy, gib, gib <= _USABLE * machine.gib)
        if found.fits:
            break
    return found
