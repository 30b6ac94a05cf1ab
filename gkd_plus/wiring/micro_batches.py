"""Builds what `micro_batch_tokens` asks for. For `auto`, it sets the free memory against each model's footprint."""

from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from ..config.plan import Plan
from ..config.specs import Loaded
from ..core.device_memory import free_and_total, most_kept
from ..core.distributed import full_shape, gathered, world_size
from ..core.launch import uses_fsdp
from ..losses.single_pass import GPU_BLOCK_BYTES
from ..micro_batches.by_tokens import ByTokens, TokenLimits
from ..micro_batches.footprint import Footprint, footprint
from ..models.replica import inference
from ..step import Step
from ..teachers.itself import AveragedTeacher
from ..teachers.local import LocalTeacher
from ..types import LOGITS, Row

_USABLE = 0.8  # Of the free memory. The rest is for fragmentation and for the buffers of collectives.
_MOST_ON_A_CPU, _MOST_ON_A_GPU = 4096, 32768  # Beyond these, a larger micro-batch would only take more memory.
_TEACHERS_ROW = 256  # A teacher's tokens and images may differ from the student's, so it gets a made-up row.


def by_tokens(plan: Plan, step: Step, loaded: Loaded) -> ByTokens | None:
    tokens = plan.args.micro_batch_tokens
    if isinstance(tokens, int):
        return ByTokens(TokenLimits(tokens, plan.args.teacher_tokens_at_once))
    return None if tokens is None else ByTokens(None, _Measuring(plan, step, loaded))


@dataclass
class _Measuring:
    plan: Plan
    step: Step
    loaded: Loaded

    def __call__(self, row: Row) -> TokenLimits:
        """All ranks must call this, and all get the limits of the one with the least room."""
        row = replace(row, input_ids=row.input_ids[: max(2, len(row.input_ids) // row.shared_by)], shared_by=1)
        student = footprint(self.step.student.model, self._run_student, row)
        teachers = self.loaded.all_of(LocalTeacher) + [each.inner for each in self.loaded.all_of(AveragedTeacher)]
        scoring = [_of_teacher(each, row).in_scoring() for each in teachers]
        room = self._room()
        teacher = self._fitting(room, max(scoring, default=0))
        micro_batch = self._fitting(room, student.in_training(self._checkpoints_every_layer()))
        return TokenLimits(min(micro_batch, teacher), min(teacher, self.plan.args.teacher_tokens_at_once))

    def _checkpoints_every_layer(self) -> bool:
        options = self.plan.args.activation_checkpointing_kwargs or {}
        return self.plan.args.activation_checkpointing and options.get("every_n_layers", 1) == 1

    def _run_student(self, rows: list[Row]) -> None:
        student, reads = self.step.student, frozenset(name for term in self.step.terms for name in term.reads)
        with inference(student.model), self.loaded.accelerator.autocast():
            student(student.model, self.step.layout.pack(rows), reads, lambda scores: [])

    def _room(self) -> float:
        """The bytes that will be free for activations, once the run has all else that it needs."""
        free, total = free_and_total(self.plan.args.device)
        decoder, samples = self.loaded.writer.decoder, self.plan.generates or self.plan.options.eval_generate
        kept = 2 * most_kept(free, total) if samples and decoder and decoder.is_on else 0  # From step to step.
        return _USABLE * free - kept - GPU_BLOCK_BYTES - self._update_bytes(self.step.student.model)

    def _update_bytes(self, student: nn.Module) -> float:
        """Of the gradients and Adam's two moments, which may not exist yet, and of the loss's gradient of a head."""
        args, trained = self.plan.args, [p for p in student.parameters() if p.requires_grad]
        sizes = [full_shape(p).numel() for p in trained]
        stage = getattr(args.deepspeed_plugin, "zero_stage", 0)
        if stage or uses_fsdp(args):  # They update in fp32. FSDP keeps the gradients whole between micro-batches.
            state = sum(sizes) * (8 / world_size() + (4 / world_size() if stage >= 2 else 4))
        else:
            state = 3 * sum(p.nbytes for p in trained)
        return state + 8 * max(sizes, default=0)

    def _fitting(self, room: float, each_token: float) -> int:
        """A power of two, so that small changes in the free memory seldom change it."""
        most = _MOST_ON_A_CPU if self.plan.args.device.type == "cpu" else _MOST_ON_A_GPU
        tokens = int(max(1, min(most, room / max(1, each_token))))
        return min(gathered([1 << (tokens.bit_length() - 1)]))


def _of_teacher(teacher: LocalTeacher, row: Row) -> Footprint:
    ids = [5] * min(len(row.input_ids), _TEACHERS_ROW)
    return footprint(teacher.network, partial(_run_teacher, teacher), type(row)(ids, ids))


def _run_teacher(teacher: LocalTeacher, rows: list[Row]) -> None:
    with teacher.score(rows, frozenset({LOGITS})):
        pass
