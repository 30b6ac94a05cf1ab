"""A padding-free layout for a model that is not known to keep the rows apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from ..core.distributed import gathered, note
from ..losses.functional import IGNORE
from ..models.fast.first_use import described, limit_for, mismatch
from ..models.replica import inference
from ..types import Layout, Packed, Row

_PROBE = [Row(ids, [IGNORE, *ids[1:]]) for ids in ([3, 4, 5, 6, 7, 8, 9], [10, 11, 12, 13])]


@dataclass(frozen=True)
class CheckedLayout:
    """`fast` unless the `probe` names an obstacle. It does for Jamba, whose recurrences cannot be told of the rows."""

    fast: Layout
    plain: Layout
    probe: Callable[[], str | None]  # It gives all ranks one answer.
    role: str

    def pack(self, rows: Sequence[Row]) -> Packed:
        return self.chosen.pack(rows)

    @cached_property
    def chosen(self) -> Layout:
        """Decided at the first use, because a ZeRO-3 model cannot run until the engine has wrapped it."""
        if obstacle := self.probe():
            note(f"The {self.role} cannot take rows laid end to end ({obstacle}), so its rows are padded instead.")
        return self.plain if obstacle else self.fast


def difference(model: nn.Module, fast: Layout, plain: Layout) -> str | None:
    """All ranks must call this."""
    try:
        found, expected = _logits(model, fast), _logits(model, plain)
        fault = mismatch("logits", found, expected, limit_for(model, expected))
    except Exception as error:
        fault = described(error)
    return next(iter(gathered([fault] if fault else [])), None)


def _logits(model: nn.Module, layout: Layout) -> Tensor:
    """Of the second row, which is the one that a mistake would change."""
    probe = layout.pack(_PROBE)
    with inference(model):
        logits = probe.places["layers"].select(model(**probe.inputs, use_cache=False)["logits"])
    return logits[len(_PROBE[0].supervised) :].float()
