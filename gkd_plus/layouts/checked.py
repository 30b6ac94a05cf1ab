"""A padding-free layout for a model that is not known to keep the rows apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from ..losses.functional import IGNORE
from ..models.fast.first_use import described, mismatch, passed_on_all_ranks
from ..models.replica import inference
from ..types import Layout, Packed, Row

_PROBE = [Row(ids, [IGNORE, *ids[1:]]) for ids in ([3, 4, 5, 6, 7, 8, 9], [10, 11, 12, 13])]


@dataclass(frozen=True)
class CheckedLayout:
    """`fast` if the model gives it the logits of `plain`. BART's and RoBERTa's decoders, for instance, do not."""

    fast: Layout
    plain: Layout
    model: nn.Module
    role: str

    def pack(self, rows: Sequence[Row]) -> Packed:
        return self.chosen.pack(rows)

    @cached_property
    def chosen(self) -> Layout:
        """Decided at the first use, because a ZeRO-3 model cannot run until the engine has wrapped it."""
        try:
            fault = mismatch("logits", self._logits(self.fast), self._logits(self.plain))
        except Exception as error:
            fault = described(error)
        otherwise = f"the {self.role} cannot take rows laid end to end, so its rows are padded instead"
        return self.fast if passed_on_all_ranks(fault, otherwise) else self.plain

    def _logits(self, layout: Layout) -> Tensor:
        """Of the second row, which is the one that a mistake would change."""
        probe = layout.pack(_PROBE)
        with inference(self.model):
            logits = probe.places["layers"].select(self.model(**probe.inputs, use_cache=False)["logits"])
        return logits[len(_PROBE[0].supervised) :].float()
