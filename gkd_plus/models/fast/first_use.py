"""What the fast paths share when they compare themselves with the plain path, at their first use."""

import torch
from torch import Tensor, nn

from ...core.distributed import gathered, note

FAILED_ITS_CHECK = "The faster way failed its check"
HALF_LIMIT = 0.1  # Above the rounding of 16-bit layers. Rows that see each other, or get wrong positions, are far off.
_FP32_LIMIT = 0.01  # Above the rounding of TF32.


def limit_for(model: nn.Module, logits: Tensor) -> float:
    """accelerate widens what a model returns under autocast, so the logits' values show their precision."""
    is_rounded = any(logits.equal(logits.to(half).to(logits)) for half in (torch.bfloat16, torch.float16))
    return HALF_LIMIT if is_rounded or any(each.element_size() < 4 for each in model.parameters()) else _FP32_LIMIT


def mismatch(what: str, fast: Tensor, plain: Tensor, limit: float = HALF_LIMIT) -> str | None:
    """A broken model is no fault of a fast path. The loss will name it."""
    error = float((fast.float() - plain.float()).norm() / plain.float().norm())
    if error <= limit or not plain.isfinite().all() or fast.equal(plain):
        return None
    return f"its {what} are off by {error:.0%}"


def described(error: Exception) -> str:
    """Our own refusals are sentences already."""
    is_ours = type(error) is NotImplementedError and str(error).startswith("its ")
    return str(error) if is_ours else f"{type(error).__name__}: {error}".splitlines()[0]


def passed_on_all_ranks(fault: str | None, otherwise: str) -> bool:
    """All ranks must call this. If any has a `fault`, there is one warning, which says what happens `otherwise`."""
    faults = gathered([fault] if fault else [])
    if faults:
        note(f"Warning: {otherwise}. {FAILED_ITS_CHECK} ({faults[0]}).")
    return not faults
