"""GKD's mix of the student's samples with the teacher's, or with the data set's answers.

Choices and seeds are functions of the step, not of any generator's state. Ranks thus agree without talking, and a
resumed run repeats an unbroken one.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from ..config.encoders import encoder_of
from ..config.plan import Plan
from ..config.specs import Loaded, RolloutSpec
from ..core.distributed import rank, world_size
from ..generation.of_plan import sampling_of
from ..generation.sampling import Writer
from ..generation.settings import Sampling, derived_seed
from ..generation.student import ChangingWriter
from ..types import COMPLETIONS, Rollout, Row, Source
from .order import in_order, real_rows, with_rows
from .tools import ToolUse


def choose_source(seed: int, step: int, part: int, lmbda: float, seq_kd: bool) -> Source:
    if random.Random(derived_seed("source", seed, step, part)).random() < lmbda:
        return "student"
    return "teacher" if seq_kd else "dataset"


@dataclass
class SampledRollout:
    """Each micro-batch has one source, or each `group` of a prompt's rows. Each model samples once for all its rows."""

    student: ChangingWriter
    teacher: Writer | None
    sampling: Sampling
    lmbda: float = 1.0
    seq_kd: bool = False
    seed: int = 0
    tools: ToolUse | None = None
    group: int = 1

    def rows(self, batches: Sequence[list[Row]], step: int) -> list[list[Row]]:
        rows = real_rows(batches)
        parts, count = self._parts(batches)
        sources = [choose_source(self.seed, step, part, self.lmbda, self.seq_kd) for part in range(count)]
        writers: dict[Source, Writer | None] = {"student": self.student, "teacher": self.teacher}
        for source, writer in writers.items():
            if source not in sources:
                continue
            if writer is None:
                raise ValueError(
                    "`seq_kd` needs a teacher that has a `completions` method. Give it one, or turn that off."
                )
            # A rank that has no such row still takes part, because a sharded model needs it.
            chosen = [index for index, part in enumerate(parts) if sources[part] == source]
            seed = derived_seed(source, self.seed, step, rank())
            for index, row in zip(chosen, self._answered(writer, [rows[i] for i in chosen], source, seed), strict=True):
                rows[index] = row
        return with_rows(batches, rows)

    def _parts(self, batches: Sequence[list[Row]]) -> tuple[list[int], int]:
        """For each real row, the part of the step that has one source. And the number of those on all ranks."""
        if self.group == 1 or self.lmbda in (0, 1):
            return [number for number, rows in enumerate(batches) for _ in real_rows([rows])], len(batches)
        everyones, places = in_order(batches, [None] * len(real_rows(batches)))
        return [place // self.group for place in places], math.ceil(len(everyones) / self.group)

    def _answered(self, writer: Writer, rows: list[Row], source: Source, seed: int) -> list[Row]:
        if self.tools is not None and source == "student":
            return self.tools.answered(self.student.frozen(), rows, self.sampling, seed)
        completions = writer.completions(rows, self.sampling, seed)
        return [row.completed(ids, source) for row, ids in zip(rows, completions, strict=True)]


def _rows_of_a_step(plan: Plan) -> int:
    ranks = 1 if plan.args.accelerator_config.split_batches else world_size()
    return plan.args.per_device_train_batch_size * plan.args.gradient_accumulation_steps * ranks


@dataclass(frozen=True, eq=False)
class SampledSpec(RolloutSpec):
    seq_kd: bool
    uses_vllm: bool

    TITLE = "Sampling"
    REFUSALS = {
        "Rewards, tools and `num_iterations` apply to the student's own samples. Name a teacher, and raise `lmbda` "
        "above 0.": lambda spec, plan: (
            not (plan.has_teacher and plan.options.lmbda > 0)
            and (plan.rewards or plan.toolbox or (plan.options.num_iterations > 1 and not spec.seq_kd))
        ),
        "`num_generations` would only repeat the data set's answers. Raise `lmbda`, or set `seq_kd: true`.": (
            lambda spec, plan: plan.options.num_generations > 1 and not (plan.generates or plan.args.rollout)
        ),
        "A step's rows, on all ranks together, must be whole groups of `num_generations`. Change that, the batch size "
        "or `gradient_accumulation_steps`.": lambda spec, plan: _rows_of_a_step(plan) % plan.options.num_generations,
        "The teacher cannot call tools. Turn `seq_kd` off.": lambda spec, plan: plan.toolbox and spec.seq_kd,
        "`use_vllm` cannot sample from images yet. Turn it off.": lambda spec, plan: (
            spec.uses_vllm and plan.student.image_inputs
        ),
        "vLLM loads the student from disk. Save it and pass its folder, or drop `use_vllm`.": lambda spec, plan: (
            spec.uses_vllm and not plan.student.config.name_or_path
        ),
    }

    @classmethod
    def read(cls, plan: Plan) -> Iterator[Self]:
        if plan.generation is not None:
            yield cls(plan.generation.seq_kd, getattr(plan.args, "use_vllm", False))

    @property
    def needs(self) -> Mapping[str, str]:
        return {COMPLETIONS: "`seq_kd`"} if self.seq_kd else {}

    def build(self, inner: Rollout, plan: Plan, loaded: Loaded) -> SampledRollout:
        args, options, sampling = plan.args, plan.options, sampling_of(plan, loaded.student.generation_config)
        rollout = SampledRollout(loaded.writer, None, sampling, options.lmbda, self.seq_kd, args.seed)
        rollout.group = options.num_generations
        if self.uses_vllm:
            from .vllm import VllmSampler  # Importing it starts vLLM's own imports.

            models = loaded.student, loaded.accelerator, plan.processing_class
            rollout.student = VllmSampler(*models, args, plan.longest_sampled_row)
        if plan.toolbox is not None:
            rollout.tools = ToolUse(plan.toolbox, encoder_of(plan, True), args.max_tool_calling_iterations, loaded.log)
        return rollout
