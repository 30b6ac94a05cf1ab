"""A teacher that runs in the training job."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from ..core._compat import adapters_off
from ..core.distributed import reshard, together
from ..core.tally import broken_teacher_error
from ..generation.decoding import prompts_end_to_end
from ..generation.fixed_decoder import FixedShapeDecoder
from ..generation.sampling import sample_rows
from ..generation.settings import Ids, Sampling
from ..losses.targets import Projection
from ..models.replica import inference
from ..models.scoring import Scorer
from ..models.tying import without_peft
from ..quantization.training import unrounded
from ..types import EVERYTHING, FILLER, LOGITS, Layout, Row, Scores, Teacher
from ..vision.image_inputs import ImageInputs


class Borrowed(nn.Module):
    """The student as its own teacher, without a second copy: as it is, or as its base with the adapters off."""

    student: PreTrainedModel

    def __init__(self, student: PreTrainedModel, as_base: bool) -> None:
        super().__init__()
        self.config, self.as_base = student.config, as_base
        vars(self)["student"] = student  # Not a submodule: `eval()` or `to()` on this must not reach the student.

    @contextmanager
    def scope(self) -> Iterator[None]:
        with adapters_off(self.student) if self.as_base else nullcontext(), unrounded(self.student):
            yield

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.scope():
            return self.student(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with self.scope():
            return self.student.generate(*args, **kwargs)


class LocalTeacher(Teacher):
    """It has a layout of its own, so its attention need not be the student's. `autocast` is the run's precision."""

    provides = EVERYTHING

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        autocast: Callable[[], AbstractContextManager[None]] = nullcontext,
        image_inputs: ImageInputs | None = None,
        decoder: FixedShapeDecoder | None = None,
    ) -> None:
        self.model, self.layout, self.autocast, self.image_inputs = model, layout, autocast, image_inputs
        self.decoder = decoder
        self._broken: Tensor | None = None  # Whether any logits were not finite. A CUDA graph may hold its address.
        self.borrowed = isinstance(model, Borrowed)
        self.network = model.student if isinstance(model, Borrowed) else model
        self.scorer = Scorer(self.network, "teacher")

    @contextmanager
    def _running(self) -> Iterator[None]:
        scope = self.model.scope() if isinstance(self.model, Borrowed) else nullcontext()
        with scope, inference(self.network) if self.borrowed else torch.no_grad(), self.autocast():
            self.network.eval()
            yield

    @contextmanager
    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> Iterator[Scores]:
        """Once the model runs its logits cost nothing, so they come with anything else."""
        found: list[Scores] = []

        def keep(scores: Scores) -> list[Tensor]:
            found.append(scores if scores.logits is None else Scores(self._held(scores.projection)))
            return []

        try:
            first_use = self.scorer.head is None
            with self._running():
                self.scorer(self.network, self.layout.pack(rows), needs, keep)
            at_head, at_end = found
            if first_use and at_head.projection.has_broken_head():
                raise broken_teacher_error("in its head")  # Every rank has the same head.
            yield Scores(at_head.logits, at_end.values)
        finally:
            if not self.borrowed:
                reshard(self.network)

    def has_plain_head(self) -> bool:
        """Whether its scores are hidden states and a head, and not whole logits. All ranks must call this."""
        if self.scorer.head is None:
            with self.score([FILLER], frozenset({LOGITS})):
                pass
        return self.scorer.head is not None and self.scorer.head.squash is not None

    def _held(self, logits: Projection) -> Projection:
        # FSDP frees a borrowed head when the student runs. ZeRO-3 only lets go of it, so an alias is enough.
        hold = torch.clone if self.borrowed and isinstance(self.network, FSDPModule) else torch.detach
        weight, bias = (None if x is None else hold(x) for x in (logits.weight, logits.bias))
        return replace(logits, weight=weight, bias=bias)

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        with self._running():
            prompts_end_to_end(self.network)  # Its probe makes NaNs, which are no fault of the teacher's.
            with without_peft(self.network).get_output_embeddings().register_forward_hook(self._watch):
                completions = sample_rows(self.network, rows, sampling, seed, self.image_inputs, self.decoder)
        with together():
            if self._broken is not None and self._broken:
                self._broken.zero_()
                raise broken_teacher_error("while it samples")
        return completions

    def _watch(self, head: nn.Module, args: object, logits: Tensor) -> Tensor:
        """Sampling goes on to its end, since the other ranks may need this one."""
        if self._broken is None:
            self._broken = logits.new_zeros((), dtype=torch.bool)
        self._broken |= ~logits.amax(-1).isfinite().all()
        return logits.nan_to_num(0.0, neginf=-math.inf)
