"""The methods that are compared. Each has four settings, of which the validation split chooses one for each task."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gkd_plus import GKDTrainer

from . import candidates
from .tasks import TASKS

Options = dict[str, Any]


def either(first: Options, second: Options) -> list[Options]:
    return [each | {"learning_rate": rate} for each in (first, second) for rate in (2e-3, 5e-3)]


def own(name: str) -> Options:
    return {"divergence": f"{candidates.__name__}:{name}"}


RATES = [{"learning_rate": rate} for rate in (1e-3, 2e-3, 5e-3, 1e-2)]
BETAS = either({"beta": 0.0}, {"beta": 0.5})


@dataclass(frozen=True)
class Method:
    settings: list[Options]
    options: Options = field(default_factory=dict)
    trainer: str = "gkd"  # Or `sft` or `trl`.
    rival: str = "fine-tuning"  # What it must beat.
    student: str = "base"
    needs_text: bool = False  # The teacher first answers every training prompt, which counts as the method's time.
    schedule: Callable[[GKDTrainer, float, int], None] | None = None
    tasks: tuple[str, ...] = tuple(TASKS)


ON_POLICY = {"lmbda": 1.0}
METHODS = {
    "fine-tuning": Method(RATES, trainer="sft", needs_text=True),
    "off-policy": Method(BETAS, {"lmbda": 0.0}, needs_text=True),
    "on-policy": Method(BETAS, ON_POLICY),
    "trl": Method(BETAS, trainer="trl", rival="on-policy"),
    "cold-start": Method(BETAS, {"lmbda": 0.5}, rival="on-policy", needs_text=True, schedule=candidates.cold_start),
    "growing": Method(BETAS, ON_POLICY, rival="on-policy", schedule=candidates.growing),
    "greedy": Method(BETAS, ON_POLICY | {"temperature": 0.0}, rival="on-policy"),
    "entropy-switch": Method(either(own("switch_early"), own("switch_late")), ON_POLICY, rival="on-policy"),
    "rewarded": Method(
        either({"beta": 0.0}, {"beta": 0.0, "distill_weight": 0.1}),
        ON_POLICY | {"num_generations": 4, "temperature": 1.0},
        rival="teacher",
        tasks=("sort",),
    ),
    "gated": Method(either({"gated": 1.0}, {"gated": 0.1}), ON_POLICY, rival="rewarded", tasks=("sort",)),
    "other-stop/on-policy": Method(BETAS, ON_POLICY, rival="on-policy", student="other-stop", tasks=("chain",)),
    "other-stop/pooled": Method(
        either(own("pooled_forward_kl"), own("pooled_jsd")),
        ON_POLICY,
        rival="other-stop/on-policy",
        student="other-stop",
        tasks=("chain",),
    ),
    "other-tokenizer/fine-tuning": Method(RATES, trainer="sft", student="other-tokenizer", needs_text=True),
    "other-tokenizer/aligned": Method(
        either({"lmbda": 0.5}, {"lmbda": 0.0, "ce_weight": 1.0}),
        {"align_tokenizers": True, "beta": 0.0},
        rival="other-tokenizer/fine-tuning",
        student="other-tokenizer",
        needs_text=True,
    ),
}
