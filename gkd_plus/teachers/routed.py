"""Several teachers, of which each row names its own."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from ..data.encoding import Encoded, TeachersCheck
from ..data.formats import Item, unpack
from ..data.messages import RowError
from ..distributed import together
from ..generation.sampling import Writer
from ..generation.settings import Ids, Sampling, derived_seed
from ..losses.targets import ByTeacher, Targets
from ..types import COMPLETIONS, FILLER, LOGITS, Row, Scores, Teacher, to_device

COLUMN = "teacher_id"
THROUGH_ROUTING = frozenset({LOGITS, COMPLETIONS})  # The teachers' layers have nothing in common.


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


class RoutedTeacher(Teacher):
    """Every rank calls every teacher, with a filler if it has no row for it, since a sharded one needs them all."""

    def __init__(self, teachers: Mapping[str, Teacher], device: torch.device) -> None:
        self.teachers, self.device = teachers, device
        self.provides = THROUGH_ROUTING.intersection(*(each.provides for each in teachers.values()))
        self.is_remote = all(each.is_remote for each in teachers.values())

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

    def score_ahead(self, needs: frozenset[str], batches: int) -> None:
        for teacher in self.teachers.values():
            teacher.score_ahead(needs, batches)

    @contextmanager
    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> Iterator[Scores]:
        if not needs:
            yield Scores()
            return
        owners = torch.tensor([index for index, row in enumerate(rows) for _ in row.supervised], dtype=torch.long)
        parts: dict[str, tuple[Tensor, Targets]] = {}
        stats: dict[str, tuple[Tensor | float, Tensor | float]] = {}
        shares, failure = self._shares(rows), None
        with ExitStack() as stack:
            for name in sorted(shares, key=lambda name: self.teachers[name].is_remote):  # Servers work meanwhile.
                own = [rows[index] for index in shares[name]]
                scores = stack.enter_context(self.teachers[name].score(own or [FILLER], needs))
                assert scores.logits is not None
                targets = torch.isin(owners, torch.tensor(shares[name], dtype=torch.long)).nonzero()[:, 0]
                parts[name] = to_device(targets, self.device), scores.logits
                stats[f"teachers/{name}/share"] = len(targets), len(owners)
                stats |= {f"teachers/{name}/{key.removeprefix('teacher_')}": x for key, x in scores.stats.items()}
                failure = failure or scores.failure
            yield Scores(ByTeacher(parts), stats=stats, failure=failure)

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        with together():
            shares = self._shares(rows)
        written: dict[int, list[int]] = {}
        for name, own in shares.items():
            writer = self.teachers[name]
            assert isinstance(writer, Writer)
            answers = writer.completions([rows[index] for index in own], sampling, derived_seed(name, seed))
            written |= dict(zip(own, answers, strict=True))
        return [written[index] for index in range(len(rows))]

    def after_update(self, student: nn.Module) -> None:
        for teacher in self.teachers.values():
            teacher.after_update(student)

    def save(self, checkpoint: Path, write: bool) -> None:
        for name, teacher in self.teachers.items():
            teacher.save(checkpoint / "teachers" / name, write)

    def load(self, checkpoint: Path) -> None:
        for name, teacher in self.teachers.items():
            teacher.load(checkpoint / "teachers" / name)
