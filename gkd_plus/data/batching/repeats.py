"""Repeats a data set's items, for several samples of a prompt and for several updates on a rollout."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, Sampler

from ..prepare import Rows


@dataclass(frozen=True)
class Spare:
    """Fills a short step. A rank that gets nothing else makes its filler from the `item`."""

    item: Any


@dataclass(frozen=True)
class Repeats:
    """Each item comes `samples` times in a row, and then each step of `rows` items comes `updates` times."""

    samples: int
    updates: int
    rows: int
    drop_last: bool = False

    def of(self, items: Iterable[Any]) -> Iterator[Any]:
        left = (item for item in items for _ in range(self.samples))
        while (step := list(islice(left, self.rows))) and not (self.drop_last and len(step) < self.rows):
            yield from (step + [Spare(step[0])] * (self.rows - len(step))) * self.updates

    def count(self, items: int) -> int:
        steps, rest = divmod(items * self.samples, self.rows)
        return (steps + bool(rest and not self.drop_last)) * self.rows * self.updates


class _Repeated:
    def __init__(self, inner: Rows, repeats: Repeats) -> None:
        self.inner, self.repeats = inner, repeats

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.inner, "set_epoch"):
            self.inner.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return self.repeats.of(self.inner)


class RepeatedSampler(_Repeated, Sampler):
    def __len__(self) -> int:
        return self.repeats.count(len(self.inner))


class RepeatedStream(_Repeated, IterableDataset):
    pass
