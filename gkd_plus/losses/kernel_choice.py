"""Picks the Triton kernel on CUDA, after checking it against the torch path."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from .divergences import Divergence
from .rows import Block, Logits, RowLoss, Squash, torch_rows

Rows = Callable[..., Tensor]


class KernelUnavailableWarning(UserWarning):
    """Triton is absent, or cannot build the kernel here."""


class KernelMismatchWarning(UserWarning):
    """The kernel runs here, but gives wrong numbers."""


def choose_rows(loss: RowLoss, student: Tensor, teacher: Block | None, with_ce: bool) -> Rows:
    if not (student.is_cuda and isinstance(teacher, Logits) and loss.divergence.formula.in_kernel):
        return torch_rows
    if torch.float64 in (student.dtype, teacher.raw.dtype):
        return torch_rows
    # Only what the kernel is compiled for goes into the key, so that a scheduled `beta` is not checked every step.
    compiled_for = replace(loss, divergence=Divergence(loss.divergence.kind, temperature=2.0), distill_weight=1.0)
    return checked_kernel(compiled_for, student.device, student.dtype, teacher.raw.dtype, with_ce, teacher.squash)


@cache
def checked_kernel(
    loss: RowLoss, device: torch.device, dtype: torch.dtype, teacher_dtype: torch.dtype, with_ce: bool, squash: Squash
) -> Rows:
    """The kernel if it builds and agrees with the torch path on a few rows, else the torch path."""
    student, raw = 3 * torch.randn(2, 3, 5008, generator=torch.Generator().manual_seed(0)).to(device)
    student, teacher = student.to(dtype), Logits(raw.to(teacher_dtype), squash)
    ce = (torch.tensor([0, 7, 5007], device=device), torch.ones(3, device=device)) if with_ce else (None, None)
    expected = student.clone()
    expected_stats = torch_rows(loss, expected, teacher, *ce)
    try:
        from .triton_rows import triton_rows

        stats = triton_rows(loss, student, teacher, *ce)
    except Exception as error:
        message = f"The Triton loss kernel cannot run here, so the slower torch path is used: {error}"
        warnings.warn(message, KernelUnavailableWarning, stacklevel=2)
        return torch_rows
    try:
        torch.testing.assert_close(stats, expected_stats, rtol=1e-3, atol=1e-4)
        torch.testing.assert_close(student, expected, rtol=2e-2, atol=1e-5 * (loss.gradient_scale or 1))
    except AssertionError as error:
        message = f"The Triton loss kernel failed its check, so the torch path is used: {error}"
        warnings.warn(message, KernelMismatchWarning, stacklevel=2)
        return torch_rows
    return triton_rows
