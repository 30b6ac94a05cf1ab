"""A data loader that gives any number of ranks the batches of one process.

accelerate fills an uneven last batch with repeated rows, which then count twice, and splits a stream by files, so that
ranks can run dry at different steps. Here every rank walks the same global batches and takes its slice of each.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, IterableDataset, Sampler

from ..distributed import rank, world_size
from ..losses.functional import IGNORE
from .layouts import Batch


@dataclass
class _OwnSlice:
    collator: Callable[[list], Mapping]
    dataset: Any  # None for a stream, whose items are rows already. Otherwise they are indices.
    size: int
    rank: int

    def __call__(self, items: list) -> Batch:
        own = items[self.rank * self.size : (self.rank + 1) * self.size]
        batch = dict(self.collator([item if self.dataset is None else self.dataset[item] for item in own or items[:1]]))
        if not own:  # This rank must still call the models, so it runs a row that has no loss.
            batch["filler"] = True
            if batch.get("labels") is not None:
                batch["labels"] = torch.full_like(batch["labels"], IGNORE)
        return batch


class _EpochSeeded(Sampler):
    """Makes a sampler's order depend on the seed and the epoch only, not on the state of a rank's generator."""

    def __init__(self, sampler: Any, seed: int) -> None:
        self.inner, self.seed, self.epoch = sampler, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.inner)

    def __iter__(self) -> Iterator[int]:
        if hasattr(self.inner, "generator"):
            self.inner.generator = torch.Generator().manual_seed(self.seed + self.epoch)
        return iter(self.inner)


def rank_loader(dataset: Any, collator: Callable, batch_size: int, sampler: Any, args: Any) -> DataLoader:
    """`batch_size` is for one rank. A `sampler` of None keeps the order. `args` are the training arguments."""
    streaming = isinstance(dataset, IterableDataset)
    if args.accelerator_config.split_batches:
        batch_size = max(1, batch_size // world_size())
    seed = args.seed if args.data_seed is None else args.data_seed
    loader: DataLoader = DataLoader(
        dataset if streaming else range(len(dataset)),  # type: ignore[arg-type]
        batch_size * world_size(),
        sampler=None if streaming or sampler is None else _EpochSeeded(sampler, seed),
        collate_fn=_OwnSlice(collator, None if streaming else dataset, batch_size, rank()),
        drop_last=args.dataloader_drop_last,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
        persistent_workers=args.dataloader_persistent_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        generator=torch.Generator(),  # Otherwise starting an epoch draws from the generator that dropout uses.
    )
    return prepare_data_loader(loader, num_processes=1, process_index=0, dispatch_batches=False)
