"""The divergences, each with its closed-form gradient. A new one is one entry of `FORMULAS`.

Throughout, `p` is the teacher's distribution and `q` the student's, both `[rows, vocab]`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..core.own_code import OwnPart, loaded

TINY = 1e-37  # Floor of a mixture's probability, so that its logarithm stays finite where both sides underflow.
_LEAST_LOG = -1e4  # What a user's divergence gets in the place of -inf.


def weighted(probs: Tensor, values: Tensor) -> Tensor:
    """`probs * values`, in the memory of `values`, with 0 * inf taken as 0."""
    return values.mul_(probs).nan_to_num_(0.0, math.inf, -math.inf)


def row_sum(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def _gradient(q: Tensor, pull: Tensor) -> Tensor:
    """In the student's logits, from the `pull`, which is q * d(value)/dq."""
    return pull.addcmul_(q, row_sum(pull), value=-1)


# Each gives the value `[rows, 1]` and its gradient. It may overwrite `p` and `log_p`.
def _forward_kl(q: Tensor, log_q: Tensor, p: Tensor, log_p: Tensor, share: float) -> tuple[Tensor, Tensor]:
    return row_sum(weighted(p, log_p.sub_(log_q))), p.neg_().add_(q)


def _reverse_kl(q: Tensor, log_q: Tensor, p: Tensor, log_p: Tensor, share: float) -> tuple[Tensor, Tensor]:
    pull = weighted(q, log_p.neg_().add_(log_q))
    return row_sum(pull), _gradient(q, pull)


def _tvd(q: Tensor, log_q: Tensor, p: Tensor, log_p: Tensor, share: float) -> tuple[Tensor, Tensor]:
    gap = p.neg_().add_(q)
    return row_sum(gap.abs()) / 2, _gradient(q, gap.sign_().mul_(q).mul_(0.5))


def _jsd(q: Tensor, log_q: Tensor, p: Tensor, log_p: Tensor, share: float) -> tuple[Tensor, Tensor]:
    log_mix = torch.lerp(q, p, share).clamp_min_(TINY).log_()
    value = share * row_sum(weighted(p, log_p.sub_(log_mix)))
    pull = weighted(q, torch.sub(log_q, log_mix, out=log_mix)).mul_(1 - share)
    return value + row_sum(pull), _gradient(q, pull)


def _skew_kl(q: Tensor, log_q: Tensor, p: Tensor, log_p: Tensor, share: float) -> tuple[Tensor, Tensor]:
    mix = torch.lerp(q, p, share).clamp_min_(TINY)
    return row_sum(weighted(p, log_p.sub_(mix.log()))), _gradient(q, p.div_(mix).mul_(q).mul_(share - 1))


def _skew_reverse_kl(q: Tensor, log_q: Tensor, p: Tensor, log_p: Tensor, share: float) -> tuple[Tensor, Tensor]:
    mix = torch.lerp(q, p, share).clamp_min_(TINY)
    pull = weighted(q, log_q - mix.log())
    return row_sum(pull), _gradient(q, pull.addcmul_(q, q / mix, value=share - 1))


@dataclass(frozen=True)
class Formula:
    compute: Callable[[Tensor, Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    teacher_share: Callable[["Divergence"], float] = lambda divergence: 0.0  # In the mixture, if it has one.
    in_kernel: bool = False  # Whether the Triton kernel has it too. Otherwise CUDA runs it in torch.


FORMULAS = {
    "jsd": Formula(_jsd, lambda divergence: divergence.beta, in_kernel=True),
    "forward_kl": Formula(_forward_kl, in_kernel=True),
    "reverse_kl": Formula(_reverse_kl, in_kernel=True),
    "skew_kl": Formula(_skew_kl, lambda divergence: divergence.skew_alpha, in_kernel=True),
    "skew_reverse_kl": Formula(_skew_reverse_kl, lambda divergence: 1 - divergence.skew_alpha, in_kernel=True),
    "tvd": Formula(_tvd, in_kernel=True),
}
DIVERGENCES = tuple(FORMULAS)


def _own_formula(import_path: str) -> Formula:
    """Of a user's class or function, which takes `log_q` and `log_p`. Autograd finds its gradient."""
    found = loaded(import_path, "divergence")
    if isinstance(found, type):
        OwnPart("divergence", import_path, {}).check(["__call__"])
    function = found() if isinstance(found, type) else found

    def compute(q: Tensor, log_q: Tensor, p: Tensor, log_p: Tensor, share: float) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            leaf = log_q.detach().clamp_min(_LEAST_LOG).requires_grad_()
            value = function(leaf, log_p.clamp_min_(_LEAST_LOG))
            if not isinstance(value, Tensor) or value.shape != q.shape[:1] or not value.requires_grad:
                raise ValueError(
                    f"The divergence {import_path!r} must return `[tokens]` values that depend on `log_q`."
                )
            (pull,) = torch.autograd.grad(value.sum(), leaf)
        return value.detach()[:, None], _gradient(q, pull.masked_fill(q == 0, 0))

    return Formula(compute)


@dataclass(frozen=True)
class Divergence:
    """A divergence and its settings. `name` is a built-in one, or a user's own as `file.py:Class`.

    `beta` has TRL's meaning for `jsd`. `skew_alpha` is the share of the first argument that the skew KLs mix into
    their second one. `temperature` softens both sides and scales the value by its square.
    """

    name: str = "jsd"
    beta: float = 0.5
    skew_alpha: float = 0.1
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in FORMULAS and ":" not in self.name:
            choices = f"Choose one of: {', '.join(FORMULAS)}, or name your own as `file.py:Class`."
            raise ValueError(f"Unknown divergence {self.name!r}. {choices}")
        if not 0 <= self.beta <= 1:
            raise ValueError(f"`beta` must be between 0 and 1, not {self.beta}.")
        if not 0 < self.skew_alpha < 1:
            raise ValueError(f"`skew_alpha` must be above 0 and below 1, not {self.skew_alpha}.")
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"`distill_temperature` must be a positive number, not {self.temperature}.")

    @property
    def kind(self) -> str:
        """The name, with the two ends of `jsd` spelled as the KLs that they stand for."""
        ends = {0.0: "forward_kl", 1.0: "reverse_kl"}
        return ends.get(self.beta, "jsd") if self.name == "jsd" else self.name

    @cached_property
    def formula(self) -> Formula:
        return FORMULAS.get(self.kind) or _own_formula(self.name)


def value_and_gradient(divergence: Divergence, q: Tensor, log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    """The divergence `[rows, 1]` and its gradient in the student's softened logits. Overwrites `log_p`."""
    p, formula = log_p.exp(), divergence.formula
    # A NaN logit makes its whole row of probabilities NaN. `weighted` would hide that, so one column carries it.
    poison = (p[:, :1] + q[:, :1]) * 0
    value, gradient = formula.compute(q, log_q, p, log_p, formula.teacher_share(divergence))
    return value + poison, gradient
