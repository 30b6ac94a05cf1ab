"""A teacher that is run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from .._compat import adapters_off
from ..data.layouts import Batch, CausalLayout
from ..distributed import reshard
from ..generation.sampling import Ids, Sampling, sample
from ..losses.functional import IGNORE
from ..losses.single_pass import Projection
from ..models.head import HeadReader, check_head
from ..models.hidden import States
from ..models.replica import inference


class AdapterOff(nn.Module):
    """A LoRA student's base model, without a second copy of it."""

    student: Any

    def __init__(self, student: Any) -> None:
        super().__init__()
        self.config = student.config
        vars(self)["student"] = student  # Not a submodule: `eval()` or `to()` on this must not reach the student.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with adapters_off(self.student):
            return self.student(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with adapters_off(self.student):
            return self.student.generate(*args, **kwargs)


class LiveTeacher:
    """If the model is sharded, all ranks must make the same calls."""

    def __init__(self, model: Any, layout: CausalLayout, accelerator: Any) -> None:
        self.model, self.layout, self.accelerator = model, layout, accelerator
        self.borrowed = isinstance(model, AdapterOff)
        self.network = model.student if self.borrowed else model
        self.reader: HeadReader | None = None

    @contextmanager
    def _running(self) -> Iterator[None]:
        scope: AbstractContextManager = adapters_off(self.network) if self.borrowed else nullcontext()
        with scope, inference(self.network) if self.borrowed else torch.no_grad(), self.accelerator.autocast():
            self.network.eval()
            yield

    @contextmanager
    def scores(
        self, batch: Batch, select_states: Callable[[Any], States] | None = None
    ) -> Iterator[tuple[Projection, States]]:
        """The supervised tokens' projection, whose head stays gathered inside the block, and any hidden states."""
        inputs, targets = self.layout.model_inputs(batch)
        projections: list[Projection] = []
        states: States = {}

        def keep(projection: Projection) -> Tensor:
            # FSDP frees a borrowed head when the student runs. ZeRO-3 only lets go of it, so an alias is enough.
            hold = torch.clone if self.borrowed and isinstance(self.network, FSDPModule) else torch.detach
            weight, bias = (None if x is None else hold(x) for x in (projection.weight, projection.bias))
            projections.append(replace(projection, weight=weight, bias=bias))
            return projection.hidden.new_zeros(())

        def finish(value: Tensor, outputs: Any) -> Tensor:
            states.update(select_states(outputs) if select_states else {})
            return value

        try:
            with self._running():
                if self.reader is None:
                    self.reader = check_head(self.network, targets.device, "teacher")
                inputs |= {"output_hidden_states": True} if select_states else {}
                self.reader(self.network, inputs, targets != IGNORE, keep, finish)
            yield projections[0], states
        finally:
            if not self.borrowed:
                reshard(self.network)

    def completions(self, prompts: Ids, sampling: Sampling, seed: int) -> Ids:
        with self._running():
            return sample(self.network, prompts, sampling, seed)
