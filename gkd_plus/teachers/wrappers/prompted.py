"""A teacher that sees more than the student does."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ...config.encoders import students_encoder, template_defaults
from ...config.options import checked_columns
from ...config.plan import Plan
from ...config.specs import Loaded
from ...core.distributed import together
from ...data.encode.encoder import TeachersCheck
from ...data.encode.lengths import Budget, least, position_limit
from ...data.encode.seq2seq import Seq2SeqEncoder
from ...data.encode.teacher_prompt import TeacherPrompt
from ...generation.settings import Ids, Sampling
from ...types import EVERYTHING, WHOLE_LOGITS, Row, Scores, Teacher
from ...vision.encoding import NoImages
from ..spec import Reader, Source


class PromptedTeacher(Teacher):
    """Hands any other teacher the rows with its own prompt. The targets are the same, and in the same order."""

    passes_on = EVERYTHING - {WHOLE_LOGITS}

    def __init__(self, inner: Teacher, prompt: TeacherPrompt) -> None:
        self.inner, self.prompt = inner, prompt

    def expect(self, rows: Sequence[Row]) -> None:
        self.inner.expect([self.prompt.seen(row) for row in rows])

    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> AbstractContextManager[Scores]:
        return self.inner.score([self.prompt.seen(row) for row in rows], needs)

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        with together():
            seen = [self.prompt.seen(row) for row in rows]
        written = self.inner.completions(seen, replace(sampling, max_length=self.prompt.encoder.budget.total), seed)
        return [ids[: sampling.room(row.prompt)] for row, ids in zip(rows, written, strict=True)]


@dataclass(frozen=True, eq=False)
class Prompted(Reader):
    """A source whose rows are encoded apart: with its own prompt, or with its own template and image processor."""

    source: Source

    PART: ClassVar[type[Teacher]] = PromptedTeacher
    TITLE = "A teacher's own prompt"
    REFUSALS = {
        "The teacher's own prompt changes the length of the source, so the encoders' states cannot be compared. Set "
        "`hidden_weight=0`.": lambda spec, plan: plan.is_seq2seq and plan.args.hidden_weight,
    }

    def longest_row(self, plan: Plan) -> int | None:
        asked, info = self.source.entry.max_length, self.source.info
        return least(asked, position_limit(info and info.config)) if asked else self.source.context

    def prompt(self, plan: Plan) -> TeacherPrompt:
        entry, info, options, seq2seq = self.source.entry, self.source.other_model, plan.options, plan.is_seq2seq
        encoder, length = students_encoder(plan, training=False), self.longest_row(plan)
        students = encoder.budget
        if info and (entry.align_tokenizers or plan.student.image_inputs):
            own: dict[str, Any] = {"tokenizer": info.tokenizer, "vocab": info.vocab, "student_only": frozenset()}
            own |= {"image_inputs": info.image_inputs} if plan.student.image_inputs else {}
            encoder = replace(encoder, defaults=template_defaults(plan, info), **own)
        new_tokens = options.max_new_tokens if plan.generates or options.eval_generate else 0
        if isinstance(encoder, Seq2SeqEncoder):
            encoder.positions = None
        encoder.budget = Budget(prompt=length) if seq2seq else Budget(length, None, new_tokens)
        # A training row that ends with a question has a loss on its earlier answers, so the teacher must find those.
        encoder.needs_answer = students_encoder(plan, training=True).needs_answer
        sampling = replace(encoder, budget=replace(encoder.budget, new_tokens=0 if seq2seq else options.max_new_tokens))
        template, column = entry.prompt_template, None
        if entry.use_privileged_context:
            template, column = template or "{prompt}\n\n{privileged_context}", entry.privileged_context_column
        must_fit, may_cut = not (seq2seq or entry.align_tokenizers), bool(entry.max_length)
        return TeacherPrompt(encoder, sampling, entry.system_prompt, template, column, students, must_fit, may_cut)

    def row_checks(self, plan: Plan) -> list[TeachersCheck]:
        entry, info = self.source.entry, self.source.other_model
        if not (plan.student.image_inputs and info) or info.image_inputs or entry.use_privileged_context:
            return [self.prompt(plan)]
        reason = "is on a server, which cannot be sent images yet" if info.takes_images else "takes no images"
        why = (
            f"the teacher {self.source.name} {reason}. Load a vision-language teacher in the job, or give this one a "
            "caption with GKDTrainer's `use_privileged_context`."
        )
        return [NoImages(checked_columns(plan.args.dataset_columns), why), self.prompt(plan)]

    def build(self, plan: Plan, loaded: Loaded) -> Teacher:
        return PromptedTeacher(self.source.build(plan, loaded), self.prompt(plan))
