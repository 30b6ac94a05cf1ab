"""Evaluation on a model's own samples, and the record of them that the report shows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..distributed import gathered, together
from ..losses.divergences import Divergence
from ..losses.functional import IGNORE
from ..losses.single_pass import single_pass_loss
from ..step import Step
from ..types import FILLER, LOGITS, Packed, Row, Scores, Seq2SeqRow, Stats, count_targets
from .sampler import EvaluationSampler
from .text import reference_scores, repetition

FOLDER, VERSION = "samples", 1
_WITH_TEACHER = 8  # So many rows also get the teacher's completion, and each token's divergence.


@dataclass
class _EachTokensDivergence:
    divergence: Divergence
    values: list[float] = field(default_factory=list)

    reads = needs = frozenset({LOGITS})

    def count(self, rows: Sequence[Row]) -> int:
        return count_targets(rows)

    def __call__(self, student: Scores, teacher: Scores, packed: Packed, count: float) -> tuple[Tensor, Stats]:
        assert student.logits is not None
        total, each = single_pass_loss(student.logits, teacher.logits, self.divergence)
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
    teacher_samples: dict[tuple[int, ...], list[int]]  # By prompt. They do not change between evaluations.
    records: list[dict[str, Any]] = field(default_factory=list)
    _shown_prompts: list[list[int]] = field(default_factory=list)

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def add(self, rows: Sequence[Row]) -> None:
        completions = self.sampler.completions([row.prompt for row in rows], self.source)
        divergences = self._divergences(rows, completions)
        stop_ids, records = self.sampler.sampling.stop_ids, []
        for row, ids, divergence in zip(rows, completions, divergences, strict=True):
            answer = _last_answer(row)
            scores = {"stop_rate": float(ids[-1] in stop_ids), "length": len(ids), "repetition": repetition(ids)}
            scores |= reference_scores(self._text(ids), self._text(answer)) if answer else {}
            record = {"prompt": self.tokenizer.decode(row.prompt), "completion": self._text(ids), "scores": scores}
            records.append((row.prompt, ids, divergence, record | {"reference": self._text(answer)}))
        for prompt, ids, divergence, record in gathered(records):
            if divergence is not None:
                record["scores"]["divergence"] = sum(divergence) / len(ids)
            if len(self.records) < _WITH_TEACHER:
                self._shown_prompts.append(prompt)
                record["tokens"] = list(zip(self._pieces(ids), divergence or [0.0] * len(ids), strict=True))
            self.records.append(record)

    def _pieces(self, ids: list[int]) -> list[str]:
        """Each token's text. Decoded alone, a token can lose its space or hold part of a character."""
        texts = [self.tokenizer.decode(ids[:end]).rstrip("\ufffd") for end in range(len(ids) + 1)]
        return [after[len(before) :] for before, after in zip(texts, texts[1:], strict=False)]

    @torch.no_grad()
    def _divergences(self, rows: Sequence[Row], completions: list[list[int]]) -> list[list[float] | None]:
        if self.judge is None:
            return [None] * len(rows)
        sampled = [row.completed(ids, "student") for row, ids in zip(rows, completions, strict=True)]
        with together():
            self.judge.teacher.expect(sampled)
        term = _EachTokensDivergence(self.divergence)
        self.judge.apart([term]).loss(self.judge.student.model, sampled or [FILLER])
        values = iter(term.values)
        return [[next(values) for _ in row.supervised] for row in sampled]

    def finish(self, name: str, step: int, run: Path | None) -> dict[str, float]:
        """The means: over tokens for the divergence, over rows for the rest. Writes the records to any `run` folder."""
        if self.sampler.teacher is not None and self.source == "student":
            known = self.teacher_samples
            if missing := [prompt for prompt in self._shown_prompts if tuple(prompt) not in known]:
                known |= dict(zip(map(tuple, missing), self.sampler.completions(missing, "teacher"), strict=True))
            for record, prompt in zip(self.records, self._shown_prompts, strict=False):
                record["teacher"] = self._text(known[tuple(prompt)])
        with together():
            if run is not None:
                (run / FOLDER).mkdir(parents=True, exist_ok=True)
                stored = {"format_version": VERSION, "name": name, "step": step, "rows": self.records}
                samples_path(run, name, step).write_text(json.dumps(stored))
        weighted: dict[str, list[tuple[float, float]]] = {}
        for scores in (record["scores"] for record in self.records):
            for key, value in scores.items():
                weighted.setdefault(key, []).append((value, scores["length"] if key == "divergence" else 1))
        return {key: sum(v * w for v, w in pairs) / sum(w for _, w in pairs) for key, pairs in weighted.items()}


def _last_answer(row: Row) -> list[int]:
    if not isinstance(row, Seq2SeqRow) and row.input_ids == row.prompt:  # Its answers are to earlier turns.
        return []
    end = max((i + 1 for i, label in enumerate(row.labels) if label != IGNORE), default=0)
    start = max((i + 1 for i in range(end) if row.labels[i] == IGNORE), default=0)
    return row.labels[start:end]


def samples_path(run: Path, name: str, step: int) -> Path:
    return run / FOLDER / f"{name}-{step}.json"


def read_samples(run: Path) -> list[dict[str, Any]]:
    """A run's evaluations, in order of step."""
    found = [json.loads(path.read_text()) for path in sorted((run / FOLDER).glob("*.json"))]
    if any(samples["format_version"] != VERSION for samples in found):
        raise ValueError(f"The samples in {run} were written by a later gkd_plus. Upgrade the package.")
    return sorted(found, key=lambda samples: samples["step"])
