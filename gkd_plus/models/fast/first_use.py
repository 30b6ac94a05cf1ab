"""What the fast paths share when they compare themselves with the plain path, at their first use."""

from torch import Tensor

from ...core.distributed import gathered, note

FAILED_ITS_CHECK = "The faster way failed its check"
HALF_LIMIT = 0.1  # Above the rounding of 16-bit layers. Rows that see each other, or get wrong positions, are far off.


def mismatch(what: str, fast: Tensor, plain: Tensor, limit: float = HALF_LIMIT) -> str | None:
    """A broken model is no fault of a fast path. The loss will name it."""
    error = float((fast.float() - plain.float()).norm() / plain.float().norm())
    if error <= limit or not plain.isfinite().all() or fast.equal(plain):
        return None
    return f"its {what} are off by {error:.0%}"


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def passed_on_all_ranks(fault: str | None, otherwise: str) -> bool:
    """All ranks must call this. If any has a `fault`, there is one warning, which says what happens `otherwise`."""
    faults = gathered([fault] if fault else [])
    if faults:
        note(f"Warning: {otherwise}. {FAILED_ITS_CHECK} ({faults[0]}).")
    return not faults
