"""The six divergences, each with its closed-form gradient.

Throughout, `p` is the teacher's distribution and `q` the student's, both `[rows, vocab]`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

DIVERGENCES = ("jsd", "forward_kl", "reverse_kl", "skew_kl", "skew_reverse_kl", "tvd")
TINY = 1e-37  # Floor of a mixture's probability, so that its logarithm stays finite where both sides underflow.


@dataclass(frozen=True)
class Divergence:
    """A divergence and its settings.

    `beta` has TRL's meaning for `jsd`. `skew_alpha` is the share of the first argument that the skew KLs mix into
    their second one. `temperature` softens both sides and scales the value by its square.
    """

    name: str = "jsd"
    beta: float = 0.5
    skew_alpha: float = 0.1
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in DIVERGENCES:
            raise ValueError(f"Unknown divergence {self.name!r}. Choose one of: {', '.join(DIVERGENCES)}.")
        if not 0 <= self.beta <= 1:
            raise ValueError(f"`beta` must be between 0 and 1, not {self.beta}.")
        if not 0 < self.skew_alpha < 1:
            raise ValueError(f"`skew_alpha` must be above 0 and below 1, not {self.skew_alpha}.")
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"`distill_temperature` must be a positive number, not {self.temperature}.")

    @property
    def kind(self) -> str:
        """The name, with the two ends of `jsd` spelled as the KLs that they stand for."""
        return {0: "forward_kl", 1: "reverse_kl"}.get(self.beta, "jsd") if self.name == "jsd" else self.name  # type: ignore[call-overload]

    @property
    def teacher_share(self) -> float:
        """The teacher's weight in the mixture, for the divergences that have one."""
        return {"skew_kl": self.skew_alpha, "skew_reverse_kl": 1 - self.skew_alpha}.get(self.name, self.beta)


def weighted(probs: Tensor, values: Tensor) -> Tensor:
    """`probs * values`, in the memory of `values`, with 0 * inf taken as 0."""
    return values.mul_(probs).nan_to_num_(0.0, math.inf, -math.inf)


def row_sum(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def value_and_gradient(divergence: Divergence, q: Tensor, log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    """The divergence `[rows, 1]` and its gradient in the student's softened logits. Overwrites `log_p`."""
    p, kind, share = log_p.exp(), divergence.kind, divergence.teacher_share
    # A NaN logit makes its whole row of probabilities NaN. `weighted` would hide that, so one column carries it.
    poison = (p[:, :1] + q[:, :1]) * 0
    if kind == "forward_kl":
        return row_sum(weighted(p, log_p.sub_(log_q))) + poison, p.neg_().add_(q)

    # Each branch sets `pull` = q * d(value)/dq, which the softmax turns into pull - q * sum(pull).
    if kind == "reverse_kl":
        pull = weighted(q, log_p.neg_().add_(log_q))
        value = row_sum(pull)
    elif kind == "tvd":
        gap = p.neg_().add_(q)
        value, pull = row_sum(gap.abs()) / 2, gap.sign_().mul_(q).mul_(0.5)
    else:
        mix = torch.lerp(q, p, share).clamp_min_(TINY)
        if kind == "jsd":
            log_mix = mix.log_()
            value = share * row_sum(weighted(p, log_p.sub_(log_mix)))
            pull = weighted(q, torch.sub(log_q, log_mix, out=log_mix)).mul_(1 - share)
            value += row_sum(pull)
        elif kind == "skew_kl":
            value = row_sum(weighted(p, log_p.sub_(mix.log())))
            pull = p.div_(mix).mul_(q).mul_(share - 1)
        else:
            pull = weighted(q, log_q - mix.log())
            value = row_sum(pull)
            pull.addcmul_(q, q / mix, value=share - 1)
    return value + poison, pull.addcmul_(q, row_sum(pull), value=-1)
