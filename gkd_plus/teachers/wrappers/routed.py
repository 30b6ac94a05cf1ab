"""Several teachers, of which each row names its own."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...config.plan import Plan
from ...config.specs import Loaded
from ...core.distributed import together
from ...data.encode.encoder import Encoded, TeachersCheck
from ...data.formats import Item, unpack
from ...data.messages import RowError
from ...generation.settings import Ids, Sampling, derived_seed
from ...losses.targets import Targets
from ...types import EVERYTHING, FILLER, WHOLE_LOGITS, Row, Scores, Teacher, to_device
from ..spec import Route, TeacherSpec, addressed, needs_of

COLUMN = "teacher_id"


def teacher_id(cells: Item, known: Collection[str]) -> str:
    given = unpack(cells).get(COLUMN)
    if given is None:
        raise RowError(f"it has no `{COLUMN}`. With several teachers, each row names one of {list(known)}.")
    if str(given).strip() not in known:
        raise RowError(f"its `{COLUMN}` is {given!r}, but the teachers are {list(known)}. Correct it, or add that one.")
    return str(given).strip()


@dataclass(frozen=True)
class KnownTeacher:
    """Checks each row before training."""

    ids: tuple[str, ...]

    columns = (COLUMN,)

    def __call__(self, cells: Item, encoded: Encoded) -> set[str]:
        teacher_id(cells, self.ids)
        return set()


@dataclass(frozen=True)
class ForItsRows:
    """One teacher's check, for the rows that name it."""

    check: TeachersCheck
    id: str
    ids: tuple[str, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return self.check.columns

    def __call__(self, cells: Item, encoded: Encoded) -> set[str]:
        return self.check(cells, encoded) if teacher_id(cells, self.ids) == self.id else set()


@dataclass(frozen=True)
class ByTeacher(Targets):
    """Several teachers' shares of a micro-batch: for each id, the indices of its targets and its logits for them."""

    parts: Mapping[str, tuple[Tensor, Targets]]

    def shares(self) -> Mapping[str, tuple[Tensor, Targets]]:
        return self.parts

    def has_broken_states(self) -> Tensor:
        return torch.stack([part.has_broken_states() for _, part in self.parts.values()]).any()

    def part(self, targets: slice) -> "ByTeacher":
        parts = {}
        for name, (own, logits) in self.parts.items():
            within = slice(*torch.searchsorted(own, own.new_tensor([targets.start, targets.stop])).tolist())
            parts[name] = own[within] - targets.start, logits.part(within)
        return ByTeacher(parts)

    def kept(self, heads: dict[str, Any]) -> "ByTeacher":
        return ByTeacher(
            {name: (own, part.kept(heads.setdefault(name, {}))) for name, (own, part) in self.parts.items()}
        )

    def targets_log_probs(self) -> Tensor:
        order = torch.cat([own for own, _ in self.parts.values()])
        return torch.cat([part.targets_log_probs().to(order.device) for _, part in self.parts.values()])[
            order.argsort()
        ]


class RoutedTeacher(Teacher):
    """Every rank calls every teacher, with a filler if it has no row for it, since a sharded one needs them all."""

    passes_on = EVERYTHING - {WHOLE_LOGITS}

    def __init__(self, teachers: dict[str, Teacher], device: torch.device) -> None:
        self.teachers, self.device = teachers, device

    def _shares(self, rows: Sequence[Row]) -> dict[str, list[int]]:
        """The indices of each teacher's rows."""
        shares: dict[str, list[int]] = {name: [] for name in self.teachers}
        for index, row in enumerate(rows):
            if row.source != "filler":
                shares[teacher_id(row.columns, shares)].append(index)
        return shares

    def expect(self, rows: Sequence[Row]) -> None:
        for name, own in self._shares(rows).items():
            self.teachers[name].expect([rows[index] for index in own])

    @contextmanager
    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> Iterator[Scores]:
        owners = torch.tensor([index for index, row in enumerate(rows) for _ in row.supervised], dtype=torch.long)
        parts: dict[str, tuple[Tensor, Targets]] = {}
        stats: dict[str, tuple[Tensor | float, Tensor | float]] = {}
        shares, failure, values = self._shares(rows), None, dict[str, Tensor]()
        with ExitStack() as stack:
            for name in sorted(shares, key=lambda name: self.teachers[name].is_remote):  # Servers work meanwhile.
                own = [rows[index] for index in shares[name]]
                scores = stack.enter_context(self.teachers[name].score(own or [FILLER], needs_of(name, needs)))
                values |= {addressed(key, name): value for key, value in scores.values.items()}
                assert scores.logits is not None
                targets = torch.isin(owners, torch.tensor(shares[name], dtype=torch.long)).nonzero()[:, 0]
                parts[name] = to_device(targets, self.device), scores.logits
                stats[f"teachers/{name}/share"] = len(targets), len(owners)
                stats |= {f"teachers/{name}/{key.removeprefix('teacher_')}": x for key, x in scores.stats.items()}
                failure = failure or scores.failure
            yield Scores(ByTeacher(parts), values, stats, failure)

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        with together():
            shares = self._shares(rows)
        written: dict[int, list[int]] = {}
        for name, own in shares.items():
            answers = self.teachers[name].completions(
                [rows[index] for index in own], sampling, derived_seed(name, seed)
            )
            written |= dict(zip(own, answers, strict=True))
        return [written[index] for index in range(len(rows))]


@dataclass(frozen=True, eq=False)
class Routed(TeacherSpec):
    ids: tuple[str, ...]

    PART = RoutedTeacher
    TITLE = "Routed teachers"
    REFUSALS = {
        "Several teachers need each row's `teacher_id`, which SFTTrainer's rows lose. Use GKDTrainer with `lmbda=0` "
        "and a `ce_weight`.": lambda spec, plan: plan.generation is None
    }

    def routes(self) -> list[Route]:
        return [
            replace(route, takes=partial(self._names, name), address=addressed(route.address, name))
            for name, each in zip(self.ids, self.inner, strict=True)
            for route in each.routes()
        ]

    def _names(self, name: str, row: Row) -> bool:
        return row.source != "filler" and teacher_id(row.columns, self.ids) == name

    def row_checks(self, plan: Plan) -> list[TeachersCheck]:
        own = zip(self.ids, self.inner, strict=True)
        checks = [ForItsRows(check, name, self.ids) for name, each in own for check in each.row_checks(plan)]
        return [KnownTeacher(self.ids), *checks]

    def build(self, plan: Plan, loaded: Loaded) -> Teacher:
        teachers = {name: each.build(plan, loaded) for name, each in zip(self.ids, self.inner, strict=True)}
        return RoutedTeacher(teachers, plan.args.device)
