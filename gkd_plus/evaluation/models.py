"""A run's student and teacher as the samplers and the judge of one evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from ..config.encoders import encoder_of
from ..config.plan import Plan
from ..config.specs import Loaded
from ..core.distributed import any_rank, gathered, note, together
from ..data.groups import group_of
from ..generation.of_plan import with_room_for
from ..generation.settings import Sampling, derived_seed
from ..generation.student import Snapshot
from ..losses.divergences import Divergence
from ..losses.single_pass import single_pass_loss
from ..metrics.functions import ACCEPTANCE
from ..output.folder import RunFolder
from ..report.stored import Stored, write_costs, write_samples
from ..rollouts.tools import ToolUse
from ..step import Step
from ..types import COMPLETIONS, FILLER, LOGITS, OverTargets, Packed, Row, Scores, Stats
from .costs import Pace, parameters_of
from .samples import SHOWN, Judged, Task, evaluate, means


@dataclass
class _JudgeEachToken(OverTargets):
    divergence: Divergence
    drafts_at: float | None  # The temperature of speculative decoding, if that is measured.
    values: list[Judged] = field(default_factory=list)

    reads = needs = frozenset({LOGITS})

    def __call__(self, student: Scores, teacher: Scores, packed: Packed, count: float) -> tuple[Tensor, Stats]:
        total, each = single_pass_loss(student.projection, teacher.logits, self.divergence)
        assert teacher.logits is not None
        preferred = teacher.logits.likeliest(len(each), student.projection.vocab, each.device)
        accepted = [None] * len(each)
        if self.drafts_at is not None:
            distance = single_pass_loss(
                student.projection, teacher.logits, Divergence("tvd", temperature=self.drafts_at)
            )
            accepted = (1 - distance[1][:, 0] / self.drafts_at**2).tolist()
        self.values = list(map(Judged, each[:, 0].tolist(), preferred.tolist(), accepted))
        return total / count, {}


@dataclass
class TeachersAnswers:
    """Those that it has written already. They are kept between evaluations."""

    known: dict[str, list[int]] = field(default_factory=dict)
    pace: Pace = field(default_factory=Pace)


@dataclass
class Evaluation:
    """Of this rank's `batches`. The same prompts always get the same seed. All ranks must make the same calls."""

    plan: Plan
    step: Step
    loaded: Loaded
    sampling: Sampling
    divergence: Divergence
    batches: list[list[Row]]
    teachers_answers: TeachersAnswers
    pace: Pace = field(default_factory=Pace)  # The student's.

    def __post_init__(self) -> None:
        self.batches = [[row for row in rows if row.source != "filler"] for rows in self.batches]
        plan, own = self.plan, max((len(row.last_answer) for rows in self.batches for row in rows), default=0)
        self._longest_answer = max(gathered([own]))
        self.sampling = with_room_for(
            plan, self.sampling.at_temperature(plan.options.eval_temperature), self._longest_answer
        )
        rounds = plan.options.max_tool_calling_iterations
        self._tools = plan.toolbox and ToolUse(plan.toolbox, encoder_of(plan, True), rounds, lambda *logged: None)

    @cached_property
    def frozen(self) -> Snapshot:
        """The student is gathered at most once an evaluation."""
        return self.loaded.writer.frozen()

    @property
    def teacher_writes(self) -> bool:
        """With tools it does not, since it would answer without them."""
        return self.plan.scores_any_row and COMPLETIONS in self.step.teacher.provides and not self.plan.toolbox

    def _seed(self, rows: Sequence[Row]) -> int:
        return derived_seed("eval", self.plan.args.seed, repr([row.prompt for row in rows]))

    def by_student(self, rows: Sequence[Row]) -> list[Row]:
        if self._tools:
            return self._tools.answered(self.frozen, rows, self.sampling, self._seed(rows))
        completions = self.pace.timed(partial(self.frozen.completions, rows, self.sampling, self._seed(rows)))
        return [row.completed(ids, "student") for row, ids in zip(rows, completions, strict=True)]

    def by_teacher(self, rows: Sequence[Row]) -> list[Row]:
        """The teacher writes each answer once, and every rank then knows it."""
        known, pace = self.teachers_answers.known, self.teachers_answers.pace
        missing = [row for row in rows if _key(row) not in known]
        if any_rank(bool(missing)):
            written = pace.timed(partial(self.step.teacher.completions, missing, self.sampling, self._seed(missing)))
            known.update(gathered(list(zip(map(_key, missing), written, strict=True))))
        return [row.completed(known[_key(row)], "teacher") for row in rows]

    def _teachers_texts(self, rows: Sequence[Row]) -> list[str]:
        decode = self.plan.student.tokenizer.decode
        return [decode(row.last_answer, skip_special_tokens=True).strip() for row in self.by_teacher(rows)]

    @torch.no_grad()
    def _judged(self, sampled: list[Row]) -> list[list[Judged]]:
        is_draft = any(metric.name == ACCEPTANCE for metric in self.plan.metrics)
        term = _JudgeEachToken(self.divergence, (self.plan.options.eval_temperature or 1.0) if is_draft else None)
        judge = self.step.for_evaluation([term])
        judge.expect(sampled)
        with self.loaded.accelerator.autocast():
            judge.loss(judge.student.model, sampled or [FILLER])
        judge.tally.raise_any_failure()
        values = iter(term.values)
        return [[next(values) for _ in row.supervised] for row in sampled]

    def scores(self, name: str, step: int, folder: RunFolder | None, of_teacher: bool = False) -> dict[str, float]:
        """The means of the student's samples, or of the teacher's. Their records go to any `folder`, under `name`."""
        plan, tools = self.plan, self._tools
        # The teacher's answers stand in only if no row has one. A mean over both kinds would be of neither.
        stand_ins = self._teachers_texts if self.teacher_writes and not self._longest_answer else None
        task = Task(plan.student.tokenizer, self.sampling.stop_ids, plan.question_of, plan.answer_of, stand_ins)
        task = replace(task, extras=lambda: {"environments": tools.environments} if tools else {})
        if column := plan.options.eval_group_by:
            task = replace(task, group_of=lambda row: group_of(row.columns, column))
        judge = self._judged if plan.scores_any_row and not of_teacher else None
        records = evaluate(self.by_teacher if of_teacher else self.by_student, self.batches, plan.metrics, task, judge)
        for record in records:
            record["max_new_tokens"] = self.sampling.config.max_new_tokens
        if self.teacher_writes and not of_teacher:
            # A collator's whole batch need not travel.
            first = [
                row for rows in self.batches[:SHOWN] for row in gathered([replace(x, collated=None) for x in rows])
            ]
            for record, text in zip(records, self._teachers_texts(first[:SHOWN]), strict=False):
                record["teacher"] = text
        with together():
            if folder is not None:
                with folder.writing() as place:
                    write_samples(place, name, step, records)
                if name in ("student", "teacher") or (name == "eval" and step):
                    write_costs(folder.path, "teacher" if of_teacher else "student", self._costs(of_teacher))
        for metric in () if of_teacher else plan.metrics:
            if not any(metric.name in record["scores"] for record in records):
                note(f"The metric `{metric.name}` applies to no evaluation row. It may need rows with answers.")
        return means(records, [metric.name for metric in plan.metrics])

    def _costs(self, of_teacher: bool) -> Stored:
        """Several teachers count together."""
        plan, pace = self.plan, self.teachers_answers.pace if of_teacher else self.pace
        models = (
            [(each.info, each.kwargs) for each in plan.sources] if of_teacher else [(plan.student, plan.student_kwargs)]
        )
        sizes = [parameters_of(*each) or 0 for each in models]
        return {"parameters": sum(sizes) if all(sizes) else None, "tokens_a_second": pace.tokens_a_second}


def _key(row: Row) -> str:
    """Rows with one prompt may still differ in their teacher, or in what it alone sees."""
    cells = {name: cell for name, cell in row.columns.items() if isinstance(cell, str | int | list | dict)}
    return repr((row.prompt, row.image_key, cells))
