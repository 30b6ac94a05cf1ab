"""A rollout of the user's own, which a recipe names. It wraps the built-in one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ..config.plan import Plan
from ..config.specs import Loaded, RolloutSpec
from ..core.distributed import together
from ..core.own_code import OwnPart
from ..types import Rollout


@dataclass(frozen=True, eq=False)
class CustomRollout(RolloutSpec):
    part: OwnPart

    @classmethod
    def read(cls, plan: Plan) -> Iterator[Self]:
        if plan.args.rollout:
            yield cls(OwnPart.of("rollout", plan.args.rollout))

    def check(self, plan: Plan) -> None:
        self.part.check(["rows"], None)

    def build(self, inner: Rollout, plan: Plan, loaded: Loaded) -> Rollout:
        with together():
            return self.part.made(inner)
