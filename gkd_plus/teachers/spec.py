"""The specs of a run's teachers form a tree. Sources are its leaves, and wrappers stand above them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..config.plan import Plan
from ..config.specs import Loaded, Spec
from ..config.teacher_entries import TeacherEntry
from ..data.encode.encoder import TeachersCheck
from ..data.encode.lengths import least, position_limit
from ..data.encode.teacher_prompt import TeacherPrompt
from ..models.loading.compatibility import ModelInfo, describe
from ..models.loading.identity import teacher_fingerprint
from ..models.loading.overwriting import refuse_to_overwrite_teacher
from ..models.loading.weights import loading_kwargs
from ..types import LOGITS, Row, Teacher


def addressed(name: str, teacher_id: str) -> str:
    """The name of a layer of one of several teachers, since their layers have nothing in common."""
    return f"{name}@{teacher_id}"


def needs_of(teacher_id: str, needs: frozenset[str]) -> frozenset[str]:
    """What one of several teachers is asked for: its logits, and the layers that are `addressed` to it."""
    ending = addressed("", teacher_id)
    return frozenset({LOGITS, *(name.removesuffix(ending) for name in needs if name.endswith(ending))})


@dataclass(frozen=True)
class Route:
    """How rows reach one source: the `reader` is the source, or the wrapper that gives it a prompt of its own."""

    reader: "Reader"
    takes: Callable[[Row], bool] = lambda row: True
    address: str = ""  # What follows a layer's name when a term asks this source for it.
    weight: float = 1.0


@dataclass(frozen=True, eq=False)
class TeacherSpec(Spec):
    """On its own, it stands for a run that has no teacher."""

    inner: tuple["TeacherSpec", ...] = field(default=(), kw_only=True)
    PART: ClassVar[type[Teacher]] = Teacher  # The class that it builds, which alone says what that provides.

    @property
    def provides(self) -> frozenset[str]:
        return self.PART.provides_around([each.provides for each in self.inner])

    @property
    def is_whole(self) -> bool:
        """Whether it gives its whole distribution, over the student's own tokens."""
        return all(each.is_whole for each in self.inner)

    def walk(self) -> Iterator["TeacherSpec"]:
        for each in self.inner:
            yield from each.walk()
        yield self

    def routes(self) -> list[Route]:
        return [route for each in self.inner for route in each.routes()]

    def row_checks(self, plan: Plan) -> list[TeachersCheck]:
        """What it needs of each row, which is checked before training."""
        return [check for each in self.inner for check in each.row_checks(plan)]

    def build(self, plan: Plan, loaded: Loaded) -> Teacher:
        """All ranks must call this."""
        return self.PART()


class Reader(TeacherSpec):
    """One source, with the rows as it gets them."""

    source: "Source"

    @property
    def opening(self) -> str:
        return self.source.entry.opening

    def routes(self) -> list[Route]:
        return [Route(self)]

    def prompt(self, plan: Plan) -> TeacherPrompt | None:
        """None if it gets the student's rows as they are."""
        return None

    def seen(self, plan: Plan) -> Callable[[Row], Row]:
        prompt = self.prompt(plan)
        return (lambda row: row) if prompt is None else prompt.seen

    def longest_row(self, plan: Plan) -> int | None:
        return least(getattr(plan.args, "max_length", None), plan.positions)


@dataclass(frozen=True, eq=False)
class Source(Reader):
    entry: TeacherEntry
    info: ModelInfo | None = None  # None for a `Teacher` of the user's own, which has no config.
    kwargs: dict[str, Any] = field(default_factory=dict)  # For `from_pretrained`.
    served_context: int | None = None  # The longest row that its server takes, or took when it filled the cache.
    shard: bool = False

    @property
    def source(self) -> "Source":  # type: ignore[override]
        return self

    @property
    def name(self) -> str:
        assert self.info is not None
        named = self.entry.model if isinstance(self.entry.model, str) else self.info.name
        return named or f"a {self.info.config.model_type} model"

    @property
    def other_model(self) -> ModelInfo | None:
        """Its `info`, if it is a model beside the student."""
        return None if self.entry.kind else self.info

    @property
    def context(self) -> int | None:
        """The longest row that it can score."""
        return least(position_limit(self.info and self.info.config), self.served_context)

    def fingerprint(self) -> dict[str, str]:
        """What a resumed run and a cache compare, to know that it is the same teacher."""
        is_named = isinstance(self.entry.model, str)
        return teacher_fingerprint(self.entry.model, self.kwargs) if is_named else {}


def kwargs_of(entry: TeacherEntry, plan: Plan) -> dict[str, Any]:
    revision = getattr(plan.args, "teacher_model_revision", None)
    if isinstance(entry.model, str):
        refuse_to_overwrite_teacher(plan.args.output_dir, entry.model)
    return ({"revision": revision} if revision else {}) | loading_kwargs(entry.init_kwargs, plan.args.trust_remote_code)


def described(entry: TeacherEntry, plan: Plan) -> tuple[ModelInfo, dict[str, Any]]:
    """The entry's model, and what it is loaded with."""
    kwargs = kwargs_of(entry, plan)
    info = describe(entry.model, kwargs)
    refuse_to_overwrite_teacher(plan.args.output_dir, info.config.name_or_path)
    return info, kwargs
