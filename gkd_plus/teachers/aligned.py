"""A teacher whose tokenizer is not the student's."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from ..alignment.rows import AlignedRow, RowAligner
from ..distributed import together
from ..generation.settings import Ids, Sampling
from ..losses.pooled import Pooling
from ..losses.targets import Pooled
from ..types import COMPLETIONS, LOGITS, Row, Scores, Teacher
from .wrapper import WrappingTeacher

THROUGH_ALIGNMENT = frozenset({LOGITS, COMPLETIONS})


class AlignedTeacher(WrappingTeacher):
    """Hands a teacher that gives whole distributions the rows in its own tokens, and pools what it says."""

    def __init__(self, inner: Teacher, rows: RowAligner, device: torch.device, banned: tuple[int, ...] = ()) -> None:
        """`banned` are the ids that it may not write."""
        super().__init__(inner, THROUGH_ALIGNMENT)
        self.banned = banned
        self.rows, self.tables = rows, rows.aligner.tables(device)
        self._expected: dict[int, tuple[Row, AlignedRow]] = {}  # By the row's `id`, which holding it keeps unique.

    def expect(self, rows: Sequence[Row]) -> None:
        self._expected = {id(row): (row, self.rows(row)) for row in rows}
        self.inner.expect([aligned.row for _, aligned in self._expected.values()])

    @contextmanager
    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> Iterator[Scores]:
        if not needs:
            yield Scores()
            return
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
        written = super().completions(asked, self._own(sampling), seed)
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
