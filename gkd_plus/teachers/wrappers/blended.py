"""Several teachers that all score every row. The target is the weighted mean of their probabilities."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import torch
from torch import Tensor

from ...config.plan import Plan
from ...config.specs import Loaded
from ...losses.rows import Logits
from ...losses.targets import Targets
from ...types import LOGITS, STATES, Row, Scores, Teacher
from ..spec import Route, TeacherSpec, addressed, needs_of


@dataclass(frozen=True)
class Mixture(Targets):
    """It is mixed one block of tokens at a time, inside the loss. `parts` are whole, each beside its weight."""

    parts: Mapping[str, tuple[float, Targets]]

    is_whole = True

    @property
    def vocab(self) -> int:
        return min(part.vocab for _, part in self.parts.values())

    @property
    def bytes_a_token(self) -> int:
        """Each part's logits, and in fp32 the mixture, one part's log-probabilities and what it takes to make those."""
        return sum(part.bytes_a_token for _, part in self.parts.values()) + 3 * 4 * self.vocab

    def has_broken_states(self) -> Tensor:
        return torch.stack([part.has_broken_states() for _, part in self.parts.values()]).any()

    def prepared(self, vocab: int, device: torch.device) -> Self:
        return replace(self, parts={name: (w, x.prepared(vocab, device)) for name, (w, x) in self.parts.items()})

    def part(self, targets: slice) -> Self:
        return replace(self, parts={name: (w, x.part(targets)) for name, (w, x) in self.parts.items()})

    def kept(self, heads: dict[str, Any]) -> Self:
        return replace(
            self, parts={name: (w, x.kept(heads.setdefault(name, {}))) for name, (w, x) in self.parts.items()}
        )

    def blocks(self, count: int, size: int) -> Iterator[tuple[slice, Logits]]:
        weights = [weight for weight, _ in self.parts.values()]
        for blocks in zip(*(part.blocks(count, size) for _, part in self.parts.values()), strict=True):
            each = (cast(Logits, x).log_probs().add_(math.log(w)) for w, (_, x) in zip(weights, blocks, strict=True))
            mixed = next(each)
            for log_probs in each:
                torch.logaddexp(mixed, log_probs, out=mixed)
            yield blocks[0][0], Logits(mixed)


class BlendedTeacher(Teacher):
    """It writes no answers, since no one model gives its next token."""

    passes_on = frozenset({LOGITS, STATES})

    def __init__(self, teachers: dict[str, Teacher], weights: Mapping[str, float]) -> None:
        self.teachers, self.weights = teachers, weights

    @contextmanager
    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> Iterator[Scores]:
        with ExitStack() as stack:
            order = sorted(self.teachers, key=lambda name: self.teachers[name].is_remote)  # Servers work meanwhile.
            found = {
                name: stack.enter_context(self.teachers[name].score(rows, needs_of(name, needs))) for name in order
            }
            yield Scores(
                Mixture({name: (self.weights[name], cast(Targets, each.logits)) for name, each in found.items()}),
                {addressed(key, name): x for name, each in found.items() for key, x in each.values.items()},
                {f"teachers/{name}/{key}": x for name, each in found.items() for key, x in each.stats.items()},
                next((each.failure for each in found.values() if each.failure), None),
            )


@dataclass(frozen=True, eq=False)
class Blended(TeacherSpec):
    weights: Mapping[str, float]  # By id, in the order of `inner`. They add up to 1.

    PART = BlendedTeacher
    TITLE = "Weighted teachers"
    REFUSALS = {
        "Teachers with a `weight` must each give their whole distribution over the student's tokens, which a top-k "
        "server and a teacher with `align_tokenizers` do not. Route the rows by `id` instead.": lambda spec, plan: (
            not spec.is_whole
        )
    }

    def routes(self) -> list[Route]:
        return [
            replace(route, address=addressed(route.address, name), weight=route.weight * weight)
            for (name, weight), each in zip(self.weights.items(), self.inner, strict=True)
            for route in each.routes()
        ]

    def build(self, plan: Plan, loaded: Loaded) -> Teacher:
        teachers = {name: each.build(plan, loaded) for name, each in zip(self.weights, self.inner, strict=True)}
        return BlendedTeacher(teachers, self.weights)
