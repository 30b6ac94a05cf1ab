"""The machine that a recipe is written for, and how a run fits on it."""

from dataclasses import dataclass

import psutil
import torch

from .memory import Size, Work, estimate

ROWS_A_STEP = 16
_USABLE = 0.75  # Of the memory. The estimate leaves out buffers and fragmentation, and can be a quarter too low.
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

    def __str__(self) -> str:
        name = "a CPU" if self.kind == "cpu" else f"{self.count} GPU{'s' * (self.count > 1)}"
        return f"{name} with {self.gib:.0f} GiB{' each' * (self.count > 1)}"


@dataclass(frozen=True)
class Fit:
    launcher: str | None  # The name of an accelerate config.
    options: dict[str, str | bool]
    batch: int
    accumulation: int
    checkpointing: bool
    gib: float
    fits: bool


def fit(machine: Machine, student: Size, teacher: Size, length: int) -> Fit:
    """The quickest layout and the largest micro-batch that fit, or else the most frugal choice."""
    layouts = _SEVERAL if machine.count > 1 else [("ddp", None, {})]
    if machine.count == 1 and machine.kind == "cuda":
        layouts = [*layouts, ("ddp", None, {"teacher_offload": True})]
    rows = max(1, ROWS_A_STEP // machine.count)
    sizes = [batch for batch in (16, 8, 4, 2, 1) if batch <= rows]
    choices = [(batch, False) for batch in sizes if batch * length >= 1024 or batch == sizes[0]] + [
        (b, True) for b in sizes
    ]
    for layout, launcher, options in layouts:
        for batch, checkpointing in choices:
            work = Work(batch * length, rows * length, checkpointing, rows * length)
            parts = estimate(student, teacher, machine.count, work)[layout]
            if options.get("teacher_offload"):
                parts["teacher"] = teacher.live / 2**30
            gib = parts["student"] + parts["teacher"] + parts["working"] * (1 if machine.has_bf16 else 2)
            found = Fit(launcher, dict(options), batch, rows // batch, checkpointing, gib, gib <= _USABLE * machine.gib)
            if found.fits:
                return found
    return found
