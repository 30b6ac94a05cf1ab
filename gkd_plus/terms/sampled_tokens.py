"""The parts of the loss that read only the log-probabilities of the student's own tokens. They share one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from ..config.plan import Plan
from ..config.specs import Loaded, TermSpec
from ..generation.settings import FILTERS
from ..losses.single_pass import weighted_log_probs
from ..types import ADVANTAGES, LOGITS, SAMPLING_LOG_PROBS, OverTargets, Packed, Row, Scores, Stats


@dataclass(frozen=True)
class _Known:
    """For each target."""

    is_own: Tensor  # Whether the student sampled it.
    then: Tensor | None  # Its log-probability when it was sampled. None if the student has not changed since.
    teachers: Tensor | None
    advantages: Tensor | None


@dataclass
class SampledTokensTerm(OverTargets):
    """`distill_weight` times an estimate of reverse KL, plus `policy_weight` times GRPO's clipped objective.

    Both weigh a token by how much likelier it has become since it was sampled. A row that lacks its
    `SAMPLING_LOG_PROBS` has just been sampled, so the pass finds them. With `remembers`, it keeps them for `take`.
    """

    vocab: int
    temperature: float = 1.0  # Of sampling, which is the policy.
    distill_weight: float = 0.0
    most_weight: float | None = 2.0  # For the estimate's importance weights.
    policy_weight: float = 0.0
    clip: tuple[float, float] = (0.8, 1.2)  # For the policy's ratios.
    remembers: bool = False
    logs_entropy: bool = True  # False if another term does, at a temperature of its own.
    _found: list[tuple[Sequence[Row], Tensor]] = field(default_factory=list)

    reads = frozenset({LOGITS})

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({LOGITS} if self.distill_weight else ())

    def __call__(self, student: Scores, teacher: Scores, packed: Packed, count: float) -> tuple[Tensor, Stats]:
        logits, known = student.projection, self._known(teacher, packed, student.projection.hidden.device)
        logits = replace(logits, squash=logits.squash.at_temperature(self.temperature))
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(self.distill_weight or self.policy_weight)):
            surrogate, each = weighted_log_probs(
                logits, self.vocab, packed.labels.to(logits.hidden.device), lambda *at: -self._parts(known, *at)[1]
            )
        log_probs = -each[:, 1]
        if self.remembers and known.then is None:
            self._found.append((packed.rows, log_probs))
        values, _, logs = self._parts(known, slice(None), log_probs)
        stats = {name: (x.masked_fill(~known.is_own, 0).sum(), known.is_own.sum()) for name, x in logs.items()}
        if self.logs_entropy:
            stats["entropy"] = each[:, 2].sum(), known.is_own.new_full((), len(each), dtype=torch.long)
        return (values.sum() + (surrogate - surrogate.detach())) / count, stats

    def _known(self, teacher: Scores, packed: Packed, device: torch.device) -> _Known:
        def per_token(name: str) -> Tensor | None:
            return packed.per_token(name, 0.0).to(device) if any(name in r.per_token for r in packed.rows) else None

        is_own = packed.per_row([row.source == "student" for row in packed.rows]).to(device).bool()
        teachers = teacher.logits.targets_log_probs().to(device) if self.distill_weight and teacher.logits else None
        return _Known(is_own, per_token(SAMPLING_LOG_PROBS), teachers, per_token(ADVANTAGES))

    def _parts(self, known: _Known, rows: slice, log_probs: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Each token's loss, its slope in the token's log-probability, and what is logged of it."""
        is_own, values = known.is_own[rows], torch.zeros_like(log_probs)
        drift = values if known.then is None else (log_probs - known.then[rows]).masked_fill(~is_own, 0)
        ratio, slopes = drift.exp(), values
        logs = {"policy_drift": drift.abs()} if self.remembers else {}
        if known.teachers is not None:
            # Over the student's draws of one token, the mean of this slope's gradient is the gradient of reverse KL.
            estimate = ratio.clamp(max=self.most_weight or torch.inf) * (log_probs - known.teachers[rows])
            values = slopes = self.distill_weight * estimate
            logs["divergence"] = estimate
        if self.policy_weight:
            advantages = torch.zeros_like(ratio) if known.advantages is None else known.advantages[rows]
            free, clipped = -ratio * advantages, -ratio.clamp(*self.clip) * advantages
            logs |= {"policy_loss": torch.maximum(free, clipped), "policy_clipped": (clipped > free).to(ratio)}
            values = values + self.policy_weight * logs["policy_loss"]
            slopes = slopes + self.policy_weight * free.masked_fill(clipped > free, 0)
        return values.masked_fill(~is_own, 0), slopes.masked_fill(~is_own, 0), logs

    def take(self) -> list[tuple[Row, list[float]]]:
        """The log-probabilities that were found since the last call, for each row's targets."""
        found, self._found = self._found, []
        return [
            (row, own.tolist())
            for rows, values in found
            for row, own in zip(rows, values.cpu().split([len(row.supervised) for row in rows]), strict=True)
        ]


class SampledTokensSpec(TermSpec):
    TITLE = "`sampled_token`"
    REFUSALS = {
        "`sampled_token` estimates reverse KL. Set `divergence: reverse_kl`.": lambda spec, plan: (
            plan.samples_tokens and plan.args.divergence_spec().kind != "reverse_kl"
        ),
        "`sampled_token` needs the student's own samples. Set `lmbda: 1` in GKDTrainer.": lambda spec, plan: (
            plan.samples_tokens and plan.options.lmbda != 1
        ),
        "The estimate of `sampled_token` holds for samples from the student's own distribution. Set "
        "`temperature: 1`.": lambda spec, plan: plan.samples_tokens and _setting(plan, "temperature") not in (0, 1),
    }

    @classmethod
    def read(cls, plan: Plan) -> Iterator[Self]:
        if plan.rewards or plan.samples_tokens or plan.options.num_iterations > 1:
            yield cls()

    def check(self, plan: Plan) -> None:
        super().check(plan)
        if not (plan.rewards or plan.samples_tokens):
            return
        if not (plan.options.temperature and plan.options.own_generation_settings().get("do_sample", True)):
            plan.compatibility.notes.append(
                "Warning: the samples are greedy, so those of one prompt earn the same reward, and `sampled_token` is "
                "not reverse KL. Set `temperature: 1`."
            )
        if any(_setting(plan, name) not in (None, off) for name, off in FILTERS.items()):
            plan.compatibility.notes.append(
                "`top_p`, `top_k`, `min_p` and `repetition_penalty` change the samples, but not the probabilities in "
                "the loss. The gradient of `sampled_token` and of the policy term is then biased."
            )

    def build(self, plan: Plan, loaded: Loaded) -> SampledTokensTerm:
        options = plan.options
        high = options.epsilon if options.epsilon_high is None else options.epsilon_high
        term = SampledTokensTerm(plan.compatibility.vocab, most_weight=options.distillation_is_clip)
        term.clip = 1 - options.epsilon, 1 + high
        term.remembers = options.num_iterations > 1 and plan.args.sequence_parallel_size == 1  # It needs whole rows.
        return term


def _setting(plan: Plan, name: str) -> object:
    return plan.options.own_generation_settings().get(name, getattr(plan.options, name))
