"""A trainer that may have a step, and what its checkpoints hold of that."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from torch import nn
from transformers import GenerationConfig

from ...runs.record import teacher_settings
from ...runs.saving import StudentSaving
from ...runs.stopping import Stopping
from ...step import Step
from ...wiring.parts import Parts, Schedule

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T", bound="HasStep")


def hook(method: Callable[Concatenate[T, P], R]) -> Callable[Concatenate[T, P], R]:
    """A trainer that has no step, as `SFTTrainer` without a teacher, leaves the hook to its base class."""

    @wraps(method)
    def dispatch(self: T, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self.has_step:
            return method(self, *args, **kwargs)
        return getattr(super(HasStep, self), method.__name__)(*args, **kwargs)

    return dispatch


class HasStep(StudentSaving, Stopping):
    """`beta`, `lmbda`, `seq_kd` and `generation_config` are read at every step, so a callback may schedule them."""

    teacher_model: nn.Module | None = None
    beta: float = 0.5
    lmbda: float = 0.0
    seq_kd: bool = False
    generation_config: GenerationConfig | None = None
    tokens_trained_on: int = 0

    _parts: Parts | None = None

    @property
    def has_step(self) -> bool:
        return self._parts is not None

    @property
    def distillation_parts(self) -> Parts:
        if self._parts is None:
            raise AttributeError("Without a teacher this is TRL's own trainer, which has no step.")
        self._parts.follow(self._schedule())
        return self._parts

    @property
    def distillation_step(self) -> Step:
        """Its rollout, layout, teacher and terms may be replaced or wrapped before training."""
        return self.distillation_parts.step

    def _schedule(self) -> Schedule:
        return Schedule(self.beta, self.lmbda, self.seq_kd, self.generation_config)

    @hook
    def _teacher_settings(self) -> dict[str, str]:
        return teacher_settings(self.distillation_parts.plan, self.train_dataset)

    @hook
    def _save_parts(self, checkpoint: Path) -> None:
        self.distillation_parts.save(checkpoint, self.state.global_step, self.args.should_save)

    @hook
    def _load_parts(self, checkpoint: Path) -> None:
        self.distillation_parts.load(checkpoint)
