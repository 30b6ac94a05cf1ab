"""The student as its own teacher: its base, its live weights, or a moving average of those."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ..config.plan import Plan
from ..config.specs import Loaded
from ..config.teacher_entries import TeacherEntry
from ..core.distributed import any_rank, full_tensor, note, reshard, together
from ..core.formats import KEY, VERSION, refuse_if_later
from ..core.launch import student_is_sharded
from ..generation.settings import Ids, Sampling
from ..models.loading.sharding import shard_model
from ..models.loading.weights import should_shard
from ..models.replica import frozen_copy
from ..types import WHOLE_LOGITS, Row, Scores, Teacher
from .local import Borrowed, LocalTeacher
from .local_spec import leaves_its_base_alone, local_teacher
from .spec import Source

FILE = "gkd_plus_teacher.safetensors"


@dataclass(frozen=True)
class _Weight:
    used: Tensor  # The teacher's parameter, which may be a shard.
    average: Tensor  # In fp32, since 16 bits would round a small step away. It is `used` itself if that is fp32.

    def move(self, whole: Tensor, rate: float) -> None:
        if isinstance(self.average, DTensor):
            whole = distribute_tensor(whole, self.average.device_mesh, self.average.placements, src_data_rank=None)
        self.average.lerp_(whole.to(self.average.device, torch.float32), rate)
        self.used.copy_(self.average)


class AveragedTeacher(Teacher):
    """Every `every` updates, each trained weight moves the share `rate` of the way to the student's.

    `copy_student` is first called when the teacher is first needed, since only then has every rank got the weights.
    """

    provides = LocalTeacher.provides - {WHOLE_LOGITS}

    def __init__(self, student: nn.Module, copy_student: Callable[[], LocalTeacher], rate: float, every: int) -> None:
        self.student, self.copy_student, self.rate, self.every = student, copy_student, rate, every
        self.updates = 0

    @cached_property
    def inner(self) -> LocalTeacher:
        return self.copy_student()

    @cached_property
    def _weights(self) -> dict[str, _Weight]:
        own = {name: parameter.detach() for name, parameter in self.inner.model.named_parameters()}
        return {name: _Weight(own[name], own[name].float()) for name in self._trained()}

    def _trained(self) -> dict[str, nn.Parameter]:
        reshard(self.student)
        return {name: parameter for name, parameter in self.student.named_parameters() if parameter.requires_grad}

    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> AbstractContextManager[Scores]:
        return self.inner.score(rows, needs)

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        return self.inner.completions(rows, sampling, seed)

    @torch.no_grad()
    def after_update(self, student: nn.Module) -> None:
        self.updates += 1
        if self.rate and self.updates % self.every == 0:
            for name, parameter in self._trained().items():
                self._weights[name].move(full_tensor(parameter), self.rate)

    def save(self, checkpoint: Path, write: bool) -> None:
        tensors = {}
        for name, weight in self._weights.items():
            whole = full_tensor(weight.average)
            if write:
                tensors[name] = whole.to("cpu", copy=True).contiguous()
        with together():
            if write:
                checkpoint.mkdir(parents=True, exist_ok=True)
                save_file(tensors, checkpoint / FILE, {KEY: str(VERSION), "updates": str(self.updates)})

    @torch.no_grad()
    def load(self, checkpoint: Path) -> None:
        if any_rank(not (checkpoint / FILE).is_file()):
            note(f"{checkpoint} holds no averaged teacher, so the average starts from the student that it holds.")
            return
        weights = self._weights
        with together(), safe_open(checkpoint / FILE, "pt") as file:
            refuse_if_later(file.metadata(), checkpoint / FILE)
            stored = {_plain(name): name for name in file.keys()}  # noqa: SIM118
            if set(stored) != set(map(_plain, weights)):
                raise ValueError(f"{checkpoint / FILE} averages other weights than this run trains. Start afresh.")
            for name, weight in weights.items():
                weight.move(file.get_tensor(stored[_plain(name)]), 1)
            self.updates = int(file.metadata()["updates"])


def _plain(name: str) -> str:
    """The same under every layout."""
    return name.replace("._checkpoint_wrapped_module", "")


@dataclass(frozen=True, eq=False)
class Itself(Source):
    TITLE = "The student as its teacher"
    REFUSALS = {
        "The student as its own teacher cannot be cached. For its base, name that model as the teacher in place of "
        "`teacher_model_kind`.": lambda spec, plan: spec.entry.cache
    }

    @classmethod
    def look_up(cls, entry: TeacherEntry, plan: Plan) -> Self:
        placement = entry.sharding, False, student_is_sharded(plan.args)
        return cls(entry, plan.student, shard=should_shard(None, plan.student, plan.student_kwargs, *placement))

    @property
    def name(self) -> str:
        return {"base": "its own base", "live": "itself", "ema": "its own moving average"}[str(self.entry.kind)]

    @property
    def provides(self) -> frozenset[str]:
        return LocalTeacher.provides if self.entry.kind == "live" else AveragedTeacher.provides

    def build(self, plan: Plan, loaded: Loaded) -> Teacher:
        kind, student, args = str(self.entry.kind), loaded.student, plan.args
        # Over a rollout's several updates the teacher must stay as it was, so even the live weights need a copy then.
        if (kind == "live" and plan.options.num_iterations == 1) or (kind == "base" and leaves_its_base_alone(student)):
            return local_teacher(self, Borrowed(student, as_base=kind == "base"), plan, loaded)

        def copy_student() -> LocalTeacher:
            model = frozen_copy(student)
            return local_teacher(self, shard_model(model, False, args.device) if self.shard else model, plan, loaded)

        rate = {"base": 0.0, "live": 1.0, "ema": args.teacher_update_rate}[kind]
        return AveragedTeacher(student, copy_student, rate, args.teacher_sync_steps if kind == "ema" else 1)
