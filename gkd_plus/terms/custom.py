"""A term of the user's own, which a recipe names."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Self

from ..config.plan import Plan
from ..config.specs import Loaded, TermSpec
from ..core.distributed import together
from ..core.own_code import OwnPart
from ..types import Term


@dataclass(frozen=True, eq=False)
class CustomTerm(TermSpec):
    part: OwnPart

    @classmethod
    def read(cls, plan: Plan) -> Iterator[Self]:
        given = plan.args.terms or []
        yield from (cls(OwnPart.of("term", each)) for each in (given if isinstance(given, list | tuple) else [given]))

    @property
    def needs(self) -> Mapping[str, str]:
        """As far as the class says it. The step checks the rest."""
        needs = getattr(self.part.kind, "needs", None)
        return {
            name.partition("/")[0]: f"The term {self.part.import_path!r}"
            for name in (needs if isinstance(needs, Set) else ())
        }

    def check(self, plan: Plan) -> None:
        self.part.check(["count", "__call__"])

    def build(self, plan: Plan, loaded: Loaded) -> Term:
        with together():
            term = self.part.made()
            if not (hasattr(term, "reads") and hasattr(term, "needs")):
                raise ValueError(f"The term {self.part.import_path!r} must say what it `reads` and what it `needs`.")
        return term
