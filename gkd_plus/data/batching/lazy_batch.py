"""The form in which rows pass through `Trainer`."""

from collections import UserDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from ...types import Row
from .batches import CausalBatches, Tensors


class Batch(UserDict[str, Any], dict):  # type: ignore[misc]
    """Rows that read as a padded batch, for a subclass or a script that expects one. Only then are they padded.

    `UserDict` does all the work. `dict` is a base for the scripts that test for one.
    """

    rows: Sequence[Row] = ()
    show: Callable[[], dict[str, Any]]

    @classmethod
    def of(cls, rows: Sequence[Row], batches: CausalBatches) -> "Batch":
        return cls._lazy(rows, partial(batches.shown, rows))

    @classmethod
    def _lazy(cls, rows: Sequence[Row], show: Callable[[], dict[str, Any]]) -> "Batch":
        batch = cls.__new__(cls)  # The constructor is a dict's, which libraries rely on to rebuild a mapping.
        batch.rows, batch.show = rows, show
        return batch

    @cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self.show()

    @property
    def opened(self) -> bool:
        """Whether somebody has looked at the tensors, and so may have changed them."""
        return "data" in vars(self)

    def mapped(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> "Batch":
        batch = self._lazy(self.rows, lambda: change(self.data))
        if self.opened:
            batch.data = change(self.data)
        return batch

    def __copy__(self) -> "Batch":
        return self.mapped(dict)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a loader's workers. A dict's own way would read the items."""
        return Batch.__new__, (Batch,), vars(self)


def rows_of(batch: Tensors, batches: CausalBatches) -> list[Row]:
    """The rows of any batch as it is now, with whatever a hook has changed in it."""
    if not isinstance(batch, Batch):
        return batches.rows(batch)
    if not batch.opened:
        return list(batch.rows)
    rows = batches.rows(batch.data)
    if len(rows) != len(batch.rows):
        return rows
    return [_with_what_tensors_lack(row, before) for row, before in zip(rows, batch.rows, strict=True)]


def _with_what_tensors_lack(row: Row, before: Row) -> Row:
    per_token = {name: values for name, values in before.per_token.items() if len(values) == len(row.labels)}
    columns = {**before.columns, **row.columns}
    row = replace(row, source=before.source, images=before.images, shared_by=before.shared_by)
    return replace(row, columns=columns, per_token={**per_token, **row.per_token})
