"""A mixture of experts' balancing loss."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..types import ROUTER_LOSS, Packed, Row, Scores, Stats


@dataclass
class RouterTerm:
    """As in TRL, it is a mean over micro-batches, since it does not add up over tokens."""

    weight: float

    reads = frozenset({ROUTER_LOSS})
    needs = frozenset[str]()

    def count(self, rows: Sequence[Row]) -> int:
        return int(any(row.source != "filler" for row in rows))

    def __call__(self, student: Scores, teacher: Scores, packed: Packed, count: float) -> tuple[Tensor, Stats]:
        real = self.count(packed.rows)
        loss = student.values[ROUTER_LOSS] * real
        return self.weight * loss / count / packed.rows[0].shared_by, {"aux_loss": (loss, real)}
