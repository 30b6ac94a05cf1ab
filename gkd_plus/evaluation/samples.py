"""Evaluation on a model's own samples, and the record of them that the report shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..distributed import any_rank, gathered, note, together
from ..losses.divergences import Divergence
from ..losses.single_pass import single_pass_loss
from ..output.folder import RunFolder
from ..report.stored import Stored, write_samples
from ..step import Step
from ..types import FILLER, LOGITS, Packed, Row, Scores, Stats, count_targets
from .metrics import Metric, Sample, sample_of
from .sampler import EvaluationSampler
from .text import behaviour, reference_scores, without_reasoning

_WITH_TEACHER = 8  # So many rows also get the teacher's completion, and each token's divergence.
_WITH_IMAGES, _IMAGES_A_ROW = 200, 8  # About so many rows keep small copies of their first images.


@dataclass
class _EachTokensDivergence:
    divergence: Divergence
    values: list[float] = field(default_factory=list)

    reads = needs = frozenset({LOGITS})

    def count(self, rows: Sequence[Row]) -> int:
        return count_targets(rows)

    def __call__(self, student: Scores, teacher: Scores, packed: Packed, count: float) -> tuple[Tensor, Stats]:
        total, each = single_pass_loss(student.projection, teacher.logits, self.divergence)
        self.values = each[:, 0].tolist()
        return total / count, {}


@dataclass
class SampleEvaluation:
    """Collects one record a row, of what `source` writes. All ranks must make the same calls."""

    sampler: EvaluationSampler
    source: str
    tokenizer: PreTrainedTokenizerBase
    judge: Step | None  # Its teacher scores the student's samples.
    divergence: Divergence
    teacher_samples: dict[str, list[int]]  # Those that it has written already.
    metrics: Sequence[Metric]
    question_of: Callable[[Row], str]
    answer_of: Callable[[Row], str | None]
    records: list[Stored] = field(default_factory=list)
    _shown: list[Row] = field(default_factory=list)

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def add(self, rows: Sequence[Row]) -> None:
        if self.source == "teacher":
            answered = [row.completed(ids, "teacher") for row, ids in zip(rows, self._teachers(rows), strict=True)]
        else:
            answered = self.sampler.answered(rows)
        references, divergences = self._references(rows), self._divergences(answered)
        samples = [
            sample_of(row, self.question_of(row), reference, self.tokenizer)
            for row, reference in zip(answered, references, strict=True)
        ]
        completions = [each.ids for each in samples]
        with together():  # A user's function may raise on one rank alone.
            records = [self._record(*each) for each in zip(rows, samples, self._scores(samples), strict=True)]
        asked = [replace(row, collated=None) for row in rows]  # A collator's whole batch need not travel.
        for row, ids, divergence, record in gathered(list(zip(asked, completions, divergences, records, strict=True))):
            if divergence is not None:
                record["scores"]["divergence"] = sum(divergence) / len(ids)
            if len(self.records) < _WITH_TEACHER:
                self._shown.append(row)
                record["tokens"] = list(zip(self._pieces(ids), divergence or [0.0] * len(ids), strict=True))
            self.records.append(record)

    def _teachers(self, rows: Sequence[Row]) -> list[list[int]]:
        """The teacher writes each answer once, and every rank then knows it."""
        known = self.teacher_samples
        missing = [row for row in rows if _key(row) not in known]
        if any_rank(bool(missing)):
            written = self.sampler.teachers_completions(missing)
            known.update(gathered(list(zip(map(_key, missing), written, strict=True))))
        return [known[_key(row)] for row in rows]

    def _references(self, rows: Sequence[Row]) -> list[str | None]:
        """The rows' own answers, or the teacher's if no row has one. A mean over both kinds would be of neither."""
        if self.sampler.has_answers or self.sampler.teacher is None:
            return [self.answer_of(row) for row in rows]
        return [self._text(ids) for ids in self._teachers(rows)]

    def _scores(self, samples: list[Sample]) -> list[dict[str, float]]:
        scores = [behaviour(each.ids, self.sampler.sampling.stop_ids) for each in samples]
        for own, each in zip(scores, samples, strict=True):
            own |= {} if each.reference is None else reference_scores(each.answer, without_reasoning(each.reference))
        extras = {"environments": self.sampler.tools.environments} if self.sampler.tools else {}
        for metric in self.metrics if samples else ():
            for own, value in zip(scores, metric.scores(samples, extras), strict=True):
                own.pop(metric.name, None)  # A user's function may have the name of a usual measure.
                own |= {} if value is None else {metric.name: value}
        return scores

    def _record(self, row: Row, sample: Sample, scores: dict[str, float]) -> Stored:
        record: Stored = {"prompt": self.tokenizer.decode(row.prompt), "question": sample.question}
        record |= {"completion": sample.completion, "reference": sample.reference or "", "scores": scores}
        if row.images and len(self.records) < _WITH_IMAGES:
            record["images"] = [image.thumbnail() for image in row.images[:_IMAGES_A_ROW]]
        return record | ({"reference_is_teachers": True} if sample.reference and not self.answer_of(row) else {})

    def _pieces(self, ids: list[int]) -> list[str]:
        """Each token's text. Decoded alone, a token can lose its space or hold part of a character."""
        texts = [self.tokenizer.decode(ids[:end]).rstrip("\ufffd") for end in range(len(ids) + 1)]
        return [after[len(before) :] for before, after in zip(texts, texts[1:], strict=False)]

    @torch.no_grad()
    def _divergences(self, sampled: list[Row]) -> list[list[float] | None]:
        if self.judge is None:
            return [None] * len(sampled)
        with together():
            self.judge.teacher.expect(sampled)
        term = _EachTokensDivergence(self.divergence)
        judge = self.judge.apart([term])
        judge.loss(judge.student.model, sampled or [FILLER])
        judge.tally.raise_any_failure()
        values = iter(term.values)
        return [[next(values) for _ in row.supervised] for row in sampled]

    def finish(self, name: str, step: int, run: RunFolder | None) -> dict[str, float]:
        """The means: over tokens for the divergence, over rows for the rest. Writes the records to any `run` folder."""
        if self.sampler.teacher is not None and self.source == "student":
            for record, ids in zip(self.records, self._teachers(self._shown), strict=False):
                record["teacher"] = self._text(ids)
        with together():
            if run is not None:
                with run.writing() as place:
                    write_samples(place, name, step, self.records)
        for metric in self.metrics if self.source == "student" else ():
            if not any(metric.name in record["scores"] for record in self.records):
                note(f"The metric `{metric.name}` applies to no evaluation row. It may need rows with answers.")
        weighted: dict[str, list[tuple[float, float]]] = {}
        for scores in (record["scores"] for record in self.records):
            for key, value in scores.items():
                weighted.setdefault(key, []).append((value, scores["length"] if key == "divergence" else 1))
        means = {key: sum(v * w for v, w in pairs) / sum(w for _, w in pairs) for key, pairs in weighted.items()}
        return means | {f"{key}_rows": len(pairs) for key, pairs in weighted.items() if len(pairs) < len(self.records)}


def _key(row: Row) -> str:
    """Rows with one prompt may still differ in their teacher, or in what it alone sees."""
    return repr(
        (
            row.prompt,
            row.image_key,
            {name: cell for name, cell in row.columns.items() if isinstance(cell, str | int | list | dict)},
        )
    )
