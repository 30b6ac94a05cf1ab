"""Stops a `Trainer` before an update whose loss was not finite."""

from collections.abc import Callable

from torch import Tensor
from transformers import Trainer

from .._compat import deepspeed_update_held_back
from ..tally import Tally


def guarded(trainer: Trainer, tally: Tally, training_step: Callable[[], Tensor]) -> Tensor:
    """Runs one micro-batch. After a step's last, all ranks learn together whether any of its losses was not finite."""
    with deepspeed_update_held_back(trainer.accelerator):
        loss = training_step()
        tally.watch(loss)
        if trainer.accelerator.sync_gradients:
            tally.close_step(trainer.state.global_step)
    return loss
