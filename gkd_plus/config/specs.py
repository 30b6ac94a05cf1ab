"""A spec is what a run knows of one part before any weights load: what it gives or needs, and how to build it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from accelerate import Accelerator
from transformers import PreTrainedModel

from ..generation.student import StudentWriter
from ..types import Log, Rollout, Term

if TYPE_CHECKING:
    from .plan import Plan

T = TypeVar("T")
# Each message, and whether it applies to a spec in a plan. The manual's table of refusals is made from these.
Refusals = Mapping[str, Callable[[Any, "Plan"], object]]


@dataclass
class Loaded:
    """What a spec builds its part from, once the student is there."""

    student: PreTrainedModel
    accelerator: Accelerator
    writer: StudentWriter
    teachers_tokens: Callable[[], int]  # The most in one call of a teacher.
    log: Log = lambda name, total, count: None
    trainer_state: Callable[[], object] = lambda: None
    parts: list[object] = field(default_factory=list)  # The teachers, terms and rollouts that have been built so far.

    def all_of(self, kind: type[T]) -> list[T]:
        return [part for part in self.parts if isinstance(part, kind)]


@dataclass(frozen=True, eq=False)
class Spec:
    TITLE: ClassVar[str]  # What the manual calls it, if it has refusals.
    REFUSALS: ClassVar[Refusals] = {}

    def check(self, plan: "Plan") -> None:
        for message, applies in self.REFUSALS.items():
            if applies(self, plan):
                raise ValueError(self.opening + message)

    @property
    def opening(self) -> str:
        """Of a message about it."""
        return ""


class StepSpec(Spec):
    """Of a term or a rollout."""

    @classmethod
    def read(cls, plan: "Plan") -> Iterator[Self]:
        """Those that the options ask for."""
        raise NotImplementedError

    @property
    def needs(self) -> Mapping[str, str]:
        """What it needs from the teacher, each with the option that asks for it."""
        return {}


class TermSpec(StepSpec):
    def build(self, plan: "Plan", loaded: Loaded) -> Term:
        raise NotImplementedError


class RolloutSpec(StepSpec):
    def build(self, inner: Rollout, plan: "Plan", loaded: Loaded) -> Rollout:
        """`inner` is the rollout so far. The first gives the data set's own answers."""
        raise NotImplementedError
