"""Gives all ranks of a group the same rows, so that each can run a slice of every one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from ..core.distributed import together
from ..data.batching.grouping import loose_rows
from ..types import Grouping, Layout, Row


@dataclass(frozen=True)
class SharedRows:
    """Each rank has loaded and sampled rows of its own, so a step has as many rows as it would have without this."""

    inner: Grouping
    group: dist.ProcessGroup

    def __call__(self, batches: Sequence[list[Row]], layout: Layout) -> list[list[Row]]:
        own = [loose_rows([batch]) for batch in batches]
        with together():
            if None in own:
                raise ValueError("`sequence_parallel_size` cannot split a batch that a collator has laid out itself.")
        everyones: list[Any] = [None] * self.group.size()
        dist.all_gather_object(everyones, own, self.group)
        shared = [[replace(row, shared_by=len(everyones)) for row in batch] for each in everyones for batch in each]
        return self.inner(shared, layout)
