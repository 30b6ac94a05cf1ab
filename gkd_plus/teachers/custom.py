"""A teacher of the user's own: an object, or a class that a recipe names, which may wrap other teachers."""

from dataclasses import dataclass

from ..config.plan import Plan
from ..config.specs import Loaded
from ..core.distributed import together
from ..core.own_code import OwnPart
from ..types import Teacher
from .spec import Source, TeacherSpec


@dataclass(frozen=True, eq=False)
class Custom(TeacherSpec):
    """Its class gets the one `inner` teacher, or a list of them if the recipe has one, before its options."""

    part: OwnPart
    takes_list: bool = False

    @property
    def provides(self) -> frozenset[str]:
        inner = [each.provides for each in self.inner]
        return self.part.kind.provides_around(inner * 2 if self.takes_list else inner)  # A list of one is like any.

    def check(self, plan: Plan) -> None:
        if not (isinstance(self.part.kind, type) and issubclass(self.part.kind, Teacher)):
            raise ValueError(f"The teacher {self.part.import_path!r} must be a subclass of `gkd_plus.Teacher`.")
        self.part.check([], *self.inner[:1])

    def build(self, plan: Plan, loaded: Loaded) -> Teacher:
        inner = [each.build(plan, loaded) for each in self.inner]
        with together():
            teacher = self.part.made(list(inner)) if self.takes_list else self.part.made(*inner)
            if {id(each) for each in inner} - {id(each) for each in teacher.walk()}:
                raise ValueError(
                    f"The teacher {self.part.import_path!r} hides a teacher that it was given, which would then be "
                    "neither updated nor saved. Keep each in an attribute, alone or in one list or dict of teachers."
                )
        return teacher


class OwnSource(Source):
    """It wraps no other. It has no config to read, and is taken to use the student's tokenizer."""

    @property
    def _class(self) -> Custom | None:
        return Custom(part) if self.entry.model is None and (part := self.entry.own_part) else None

    @property
    def name(self) -> str:
        return (self._class.part.kind if self._class else type(self.entry.model)).__name__

    @property
    def provides(self) -> frozenset[str]:
        return frozenset((self._class or self.entry.model).provides)

    def check(self, plan: Plan) -> None:
        if self._class:
            self._class.check(plan)

    def build(self, plan: Plan, loaded: Loaded) -> Teacher:
        return self._class.build(plan, loaded) if self._class else self.entry.model
