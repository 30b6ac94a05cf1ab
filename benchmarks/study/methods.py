"""The methods that are compared. Where one has several settings, the validation split chooses among them."""

from dataclasses import dataclass, replace
from typing import Any

# `GKDConfig`'s, and these: the teacher first writes the text of `answered` prompts, `sampled` at temperature 1 if that
# is set, and with `cached` it also stores its scores of them. All of that counts as the method's time.
Options = dict[str, Any]


@dataclass(frozen=True)
class Method:
    options: Options
    settings: list[Options]
    rival: str = "fine-tuning"  # What it must beat.
    student: str = "base"
    in_trl: bool = False
    tuned_on: str | None = None  # The task whose choice of setting it takes, if not its own.


def either(first: Options, second: Options, rates: tuple[float, float] = (2e-3, 5e-3)) -> list[Options]:
    return [each | {"learning_rate": rate} for each in (first, second) for rate in rates]


FINE_TUNING = {"lmbda": 0.0, "distill_weight": 0.0, "ce_weight": 1.0}
ON_POLICY = {"lmbda": 1.0}
COLD_START = ON_POLICY | {"cold_start": 0.5, "beta": 1.0}
OFF_POLICY = {"lmbda": 0.0, "beta": 0.0}
CACHED = {"lmbda": 0.0, "cached": True}
TEXT = {"answered": 2048}
REWARDED = ON_POLICY | TEXT | {"cold_start": 0.5, "beta": 0.0, "sampled": True}
RATES = [{"learning_rate": rate} for rate in (1e-3, 2e-3, 5e-3, 1e-2)]
BETAS = [{"beta": beta, "learning_rate": rate} for beta, rate in ((0.0, 5e-3), (0.5, 5e-3), (1.0, 5e-3), (0.5, 1e-2))]
WEIGHTS = either({"distill_weight": 0.1}, {"distill_weight": 0.01})

EVERYWHERE = {
    "fine-tuning": Method(FINE_TUNING | TEXT, RATES),
    "cold-start": Method(COLD_START | TEXT, RATES),
    "cached": Method(CACHED | TEXT, either({"beta": 0.0}, {"beta": 0.5})),
    "on-policy": Method(ON_POLICY, BETAS),
    "trl": Method({}, BETAS, rival="on-policy", in_trl=True),
}
TWO_TOKENIZERS = {
    "other-tokenizer/fine-tuning": Method(FINE_TUNING | TEXT, RATES, student="other-tokenizer"),
    "other-tokenizer/aligned": Method(
        COLD_START | TEXT, either({}, OFF_POLICY, (5e-3, 1e-2)), "other-tokenizer/fine-tuning", "other-tokenizer"
    ),
}
OTHER_STOP = {
    "other-stop/on-policy": Method(ON_POLICY, BETAS, "on-policy", "other-stop"),
    "other-stop/cold-start": Method(COLD_START | TEXT, RATES, "other-stop/on-policy", "other-stop"),
}
ON_SORT = {
    "reward-groups": Method(REWARDED | {"num_generations": 4, "temperature": 1.0}, WEIGHTS, "reward-threshold"),
    "reward-threshold": Method(REWARDED | {"reward_threshold": 1.0}, WEIGHTS, "teacher"),
}
RATE = {"learning_rate": 2e-3}
ON_SUMS = {
    "fine-tuning": Method(FINE_TUNING | RATE, [{"answered": 96}, {"answered": 192}]),
    "cold-start": Method(COLD_START | RATE, [{"answered": 96}, {"seq_kd": True}]),
    "cached": Method(CACHED | OFF_POLICY | RATE, [{"answered": 64}, {"answered": 96}]),
    "on-policy": Method(ON_POLICY, [{"beta": 0.5, "learning_rate": 1e-3}]),
}
ON_FIELDS = {name: replace(method, tuned_on="sums") for name, method in ON_SUMS.items()}
# These prompts are longer, so the teacher would take all of a run's time to answer 192 of them.
FEWER = [OFF_POLICY | RATE | {"answered": 96}]
ON_FIELDS["fine-tuning"] = Method(FINE_TUNING, [RATE | {"answered": 96}])
ON_FIELDS |= {name: replace(method, settings=FEWER) for name, method in TWO_TOKENIZERS.items()}
METHODS = {
    "chain": EVERYWHERE | OTHER_STOP | TWO_TOKENIZERS,
    "shuffle": EVERYWHERE | TWO_TOKENIZERS,
    "sort": EVERYWHERE | ON_SORT,
    "sums": ON_SUMS,
    "fields": ON_FIELDS,
}
