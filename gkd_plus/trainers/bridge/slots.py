"""Lets a step have any number of micro-batches.

`Trainer` counts micro-batches to find a step's beginning and end, the epoch, and the place to resume from. So it gets
one slot for each batch that the loader gave, and a slot holds any number of micro-batches. The trainer's own methods,
and a subclass's, still see only micro-batches.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from ...core._compat import shadowed
from ...data.batching.batches import Tensors

Slot = list[Tensors]


@dataclass(frozen=True)
class _ForSlots:
    """Takes the place of a trainer's `method`."""

    function: Callable[..., Any]
    trainer: Trainer
    method: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.function(self.trainer, self.method, *args)


@contextmanager
def in_slots(trainer: Trainer) -> Iterator[None]:
    functions: dict[str, Callable[..., Any]] = {"get_batch_samples": _fill, "training_step": _train}
    functions |= {"floating_point_ops": _add_up, "_track_num_input_tokens": _add_up}
    with ExitStack() as stack:
        for name, function in functions.items():
            stack.enter_context(shadowed(trainer, name, _ForSlots(function, trainer, getattr(trainer, name))))
        yield


def without_slots(method: Callable[..., Any]) -> Callable[..., Any]:
    return method.method if isinstance(method, _ForSlots) else method


def _fill(
    trainer: Trainer, get_batch_samples: Callable[..., Any], loader: Iterator[Tensors], most: int, device: torch.device
) -> tuple[list[Slot], Tensor | None]:
    """The last slot is never empty."""
    loaded = 0

    def counted() -> Iterator[Tensors]:  # It is read by `get_batch_samples`, where an error ends all ranks.
        nonlocal loaded
        for batch in islice(loader, most):
            loaded += 1
            yield batch

    batches, targets = get_batch_samples(counted(), most, device)
    edges = [len(batches) * index // loaded for index in range(loaded + 1)] if batches else []
    return [batches[start:end] for start, end in pairwise(edges)], targets


def _train(
    trainer: Trainer, training_step: Callable[..., Tensor], model: nn.Module, slot: Slot, targets: Any
) -> Tensor:
    ends_step, total = trainer.accelerator.sync_gradients, torch.zeros((), device=trainer.args.device)
    for index, batch in enumerate(slot, 1):
        is_early = ends_step and index < len(slot)  # `Trainer` itself holds back the gradients of the earlier slots.
        trainer.accelerator.sync_gradients = ends_step and not is_early
        with _gradients_held_back(trainer, model) if is_early else nullcontext():
            total += training_step(model, batch, targets)
    return total


def _gradients_held_back(trainer: Trainer, model: nn.Module) -> AbstractContextManager[None]:
    each_batch = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
    return nullcontext() if each_batch or trainer.is_deepspeed_enabled else trainer.accelerator.no_sync(model)


def _add_up(trainer: Trainer, count: Callable[[Tensors], int | None], slot: Slot) -> int:
    return sum(count(batch) or 0 for batch in slot)
