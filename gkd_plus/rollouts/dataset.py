"""The data set's own answers."""

from collections.abc import Sequence

from ..types import Row


class DatasetRollout:
    def rows(self, batches: Sequence[list[Row]], step: int) -> list[list[Row]]:
        return list(batches)
