"""A teacher whose tokenizer is not the student's."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import torch

from ...alignment.aligner import Aligner
from ...alignment.rows import AlignedRow, RowAligner
from ...alignment.translation import Voice
from ...alignment.vocabulary import Vocabulary
from ...config.encoders import template_defaults
from ...config.plan import Plan
from ...config.specs import Loaded
from ...core.distributed import together
from ...generation.settings import Ids, Sampling
from ...losses.pooled import Pooled, Pooling
from ...models.loading.compatibility import ModelInfo, check_all
from ...models.loading.templates import settle_chat_template
from ...types import COMPLETIONS, LOGITS, Row, Scores, Teacher
from ..spec import Source
from .prompted import Prompted


class AlignedTeacher(Teacher):
    """Hands a teacher that gives whole distributions the rows in its own tokens, and pools what it says."""

    passes_on = frozenset({LOGITS, COMPLETIONS})

    def __init__(self, inner: Teacher, rows: RowAligner, device: torch.device, banned: tuple[int, ...] = ()) -> None:
        """`banned` are the ids that it may not write."""
        self.inner, self.banned = inner, banned
        self.rows, self.tables = rows, rows.aligner.tables(device)
        self._expected: dict[int, tuple[Row, AlignedRow]] = {}  # By the row's `id`, which holding it keeps unique.

    def expect(self, rows: Sequence[Row]) -> None:
        self._expected = {id(row): (row, self.rows(row)) for row in rows}
        self.inner.expect([aligned.row for _, aligned in self._expected.values()])

    @contextmanager
    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> Iterator[Scores]:
        aligned = [self._expected[id(row)][1] if id(row) in self._expected else self.rows(row) for row in rows]
        chunks, targets = [], 0
        for row, each in zip(rows, aligned, strict=True):
            chunks += [replace(chunk, start=targets + chunk.start) for chunk in each.chunks]
            targets += len(row.supervised)
        share = sum(each.reached for each in aligned), sum(each.due for each in aligned)
        with self.inner.score([each.row for each in aligned], needs) as scores:
            logits = Pooled(scores.projection, Pooling(chunks, targets, self.tables, self.rows.aligner.cells))
            yield replace(scores, logits=logits, stats={**scores.stats, "aligned_share": share})

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        """The teacher writes in its own tokens, and the text is then cut into the student's."""
        with together():
            asked = [self.rows.asked(row) for row in rows]
        written = self.inner.completions(asked, self._own(sampling), seed)
        answers = []
        for row, question, ids in zip(rows, asked, written, strict=True):
            own = self.rows.for_student(row, question, ids)
            answers.append(own[: sampling.room(row.prompt)] or [self.rows.aligner.to_student.target.stop])
        return answers

    def _own(self, sampling: Sampling) -> Sampling:
        vocabulary, config = self.rows.aligner.sides[1], copy.deepcopy(sampling.config)
        config.eos_token_id, config.pad_token_id = vocabulary.stops, vocabulary.stops[0]
        length = self.rows.prompt.encoder.budget.total
        return replace(sampling, config=config, vocab=self.tables[1].shape[1], banned=self.banned, max_length=length)


@dataclass(frozen=True, eq=False)
class Aligned(Prompted):
    aligner: Aligner

    PART = AlignedTeacher
    TITLE = "Two tokenizers"
    REFUSALS = {
        "`align_tokenizers` needs the teacher's whole vocabulary, but this server gives only its top k. Serve the "
        "teacher for its hidden states, as docs/guides/teachers.md shows.": lambda spec, plan: not spec.source.is_whole,
    }

    @classmethod
    def around(cls, source: Source, plan: Plan) -> Self:
        """This narrows the plan's vocabulary to the student's tokens."""
        info, shared = source.info, plan.compatibility
        if info is None or info.config.is_encoder_decoder or info.tokenizer is None:
            raise ValueError(f"`align_tokenizers` needs a causal teacher with a tokenizer, which {source.name} is not.")
        own = check_all(info, [])
        if not info.tokenizer.chat_template:
            shared.notes.append(f"The teacher {source.name} has no chat template, so it gets a plain one.")
        settle_chat_template(info, own)
        aligner = Aligner(
            _voice(plan.student, shared.stop_ids, "the student"), _voice(info, own.stop_ids, "the teacher")
        )
        shared.vocab = min(shared.vocab, len(aligner.maps[0].of_token[0]))
        return cls(source, aligner, inner=(source,))

    @property
    def is_whole(self) -> bool:
        return False

    def rows(self, plan: Plan) -> RowAligner:
        return RowAligner(
            self.aligner, self.prompt(plan), plan.student.tokenizer, template_defaults(plan, plan.student)
        )

    def build(self, plan: Plan, loaded: Loaded) -> Teacher:
        images = self.source.info and self.source.info.image_inputs
        banned = tuple(images.unwritable) if images else ()
        return AlignedTeacher(self.source.build(plan, loaded), self.rows(plan), plan.args.device, banned)


def _voice(model: ModelInfo, stops: list[int], role: str) -> Voice:
    owner = f"{role} {model.name}".strip()
    return Voice.of(Vocabulary(model.tokenizer, model.vocab, stops, owner), model.tokenizer, owner)
