"""A data loader that gives any number of ranks the batches of one process.

accelerate fills an uneven last batch with repeated rows, which then count twice, and splits a stream by files, so that
ranks can run dry at different steps. Here every rank walks the same global batches and takes its slice of each.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, IterableDataset, Sampler
from transformers import TrainingArguments

from ...core.distributed import note, rank, world_size
from ..prepare import Rows
from .collator import RowReader
from .lazy_batch import Batch
from .repeats import RepeatedSampler, RepeatedStream, Repeats, Spare


@dataclass
class _OwnSlice:
    read: RowReader
    dataset: Rows | None  # None for a stream, which gives its items itself. Otherwise the loader gives indices.
    size: int
    rank: int

    def __call__(self, items: list) -> Batch:
        own = [
            item for item in items[self.rank * self.size : (self.rank + 1) * self.size] if not isinstance(item, Spare)
        ]
        any_one = items[0].item if isinstance(items[0], Spare) else items[0]
        rows = self.read([item if self.dataset is None else self.dataset[item] for item in own or [any_one]])
        return Batch.of(rows if own else [row.as_filler() for row in rows], self.read.batches)


@dataclass
class _Indices:
    """Stands for the data set, so that a rank reads only its own rows."""

    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int | Spare) -> int | Spare:
        return index


class _EpochSeeded(Sampler):
    """Makes a sampler's order depend on the seed and the epoch only, not on the state of a rank's generator."""

    def __init__(self, sampler: Sampler[int], seed: int) -> None:
        self.inner, self.seed, self.epoch = sampler, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.inner)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[int]:
        if hasattr(self.inner, "generator"):
            self.inner.generator = torch.Generator().manual_seed(self.seed + self.epoch)
        return iter(self.inner)


def _repeats(args: TrainingArguments, batch_size: int, dataset: Rows) -> Repeats | None:
    samples, updates = getattr(args, "num_generations", 1), getattr(args, "num_iterations", 1)
    if samples == updates == 1:
        return None
    repeats = Repeats(
        samples, updates, batch_size * world_size() * args.gradient_accumulation_steps, args.dataloader_drop_last
    )
    if isinstance(dataset, IterableDataset) and args.dataloader_num_workers > 1:
        raise ValueError("Workers would mix up the repeated rows of a stream. Set `dataloader_num_workers` to 0 or 1.")
    if not isinstance(dataset, IterableDataset) and not repeats.count(len(dataset)):
        raise ValueError(
            f"`dataloader_drop_last` drops all rows, since they do not fill a step of {repeats.rows}. Turn it off."
        )
    return repeats


def rank_loader(
    dataset: Rows, read: RowReader, batch_size: int, sampler: Sampler | None, args: TrainingArguments, training: bool
) -> DataLoader:
    """`batch_size` is for one rank. A `sampler` of None keeps the order."""
    streaming = isinstance(dataset, IterableDataset)
    if args.accelerator_config.split_batches:
        batch_size = max(1, batch_size // world_size())
    if args.dataloader_drop_last and not streaming and len(dataset) < batch_size * world_size():
        message = (
            f"`dataloader_drop_last` drops all {len(dataset)} rows of the {'train' if training else 'eval'} set, since "
            f"they do not fill one batch of {batch_size * world_size()}. Turn it off, or lower the batch size."
        )
        if training:
            raise ValueError(message)
        note(message)
    seed = args.seed if args.data_seed is None else args.data_seed
    items: Rows = dataset if streaming else _Indices(len(dataset))
    sampler = None if streaming or sampler is None else _EpochSeeded(sampler, seed)
    if training and (repeats := _repeats(args, batch_size, dataset)):
        if streaming:
            items = RepeatedStream(items, repeats)
        else:
            sampler = RepeatedSampler(sampler or range(len(dataset)), repeats)
    loader: DataLoader = DataLoader(
        items,
        batch_size * world_size(),
        sampler=sampler,
        collate_fn=_OwnSlice(read, None if streaming else dataset, batch_size, rank()),
        drop_last=args.dataloader_drop_last,
        num_workers=args.dataloader_num_workers,
        persistent_workers=args.dataloader_persistent_workers,
        multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        prefetch_factor=args.dataloader_prefetch_factor,
        generator=torch.Generator(),  # Otherwise starting an epoch draws from the generator that dropout uses.
    )
    return prepare_data_loader(loader, num_processes=1, process_index=0, dispatch_batches=False)
