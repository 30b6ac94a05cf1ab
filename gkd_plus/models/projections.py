"""Learned projections from a student's hidden width to its teacher's.

They are parameters of the student's top module, so that DDP, ZeRO and FSDP train and synchronise them like the rest.
They must be used inside the student's forward pass.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..core._compat import never_export
from ..core.distributed import full_tensor
from ..core.formats import KEY, VERSION, refuse_if_later

PREFIX, FILE = "gkd_plus_projection_", "gkd_plus_projections.safetensors"


def attach_projections(student: nn.Module, widths: dict[str, tuple[int, int]]) -> None:
    """One for each named pair of (student, teacher) widths that differ."""
    like = next((p for p in student.parameters() if p.requires_grad), torch.zeros(()))
    generator = torch.Generator().manual_seed(0)
    for earlier in projections(student).values():  # The draws go on where those of an earlier call ended.
        torch.randn(earlier.shape, generator=generator)
    for name, (ours, theirs) in widths.items():
        if ours != theirs:
            weight = torch.randn(theirs, ours, generator=generator) / ours**0.5
            student.register_parameter(PREFIX + name, nn.Parameter(weight.to(like.device, like.dtype)))
    never_export(student, set(projections(student)))


def projections(student: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in student.named_parameters(recurse=False) if name.startswith(PREFIX)}


def project(student: nn.Module, name: str, hidden: Tensor) -> Tensor:
    weight = getattr(student, PREFIX + name, None)
    return hidden if weight is None else F.linear(hidden.to(weight), weight)


def join_optimizer(student: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
    """For an optimizer that the user built beforehand. A new group would not fit its scheduler."""
    if optimizer is not None:
        optimizer.param_groups[0]["params"] += projections(student).values()


def save_projections(student: nn.Module, folder: str, write: bool) -> None:
    """All ranks must call this."""
    weights = {name: full_tensor(p).cpu() for name, p in projections(student).items()}
    if weights and write:
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_file(weights, Path(folder, FILE), {KEY: str(VERSION)})


def load_projections(student: nn.Module, folder: str) -> None:
    """For an unsharded student. DeepSpeed and FSDP restore them from their own state."""
    path = Path(folder, FILE)
    for name, parameter in projections(student).items():
        if not path.is_file():
            raise ValueError(f"{folder} was saved without `hidden_weight`. Load it as the model instead of resuming.")
        with safe_open(path, "pt") as file:
            refuse_if_later(file.metadata(), path)
            parameter.requires_grad_().data.copy_(file.get_tensor(name))  # PEFT freezes it when it loads an adapter.
