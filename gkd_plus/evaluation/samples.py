"""Evaluation on a model's own samples, and the record of them that the report shows."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..data.layouts import Row
from ..distributed import gathered, together
from ..losses.functional import IGNORE
from ..tally import Tally
from ..trainers.window import collate
from .text import reference_scores, repetition

FOLDER, VERSION = "samples", 1
_WITH_TEACHER = 8  # So many rows also get the teacher's completion, and each token's divergence.


class SampleEvaluation:
    """Collects one record a row. All ranks must make the same calls."""

    def __init__(self, trainer: Any, source: str = "student") -> None:
        self.trainer, self.source, self.tokenizer = trainer, source, trainer._plan.student.tokenizer
        self.records: list[dict[str, Any]] = []
        self.shown_prompts: list[list[int]] = []

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def add(self, rows: list[Row]) -> None:
        prompts = [row.prompt or [] for row in rows]
        completions = self.trainer._eval_completions(prompts, self.source)
        divergences = self._divergences(prompts, completions)
        stop_ids, records = self.trainer._sampling().stop_ids, []
        for row, prompt, ids, divergence in zip(rows, prompts, completions, divergences, strict=True):
            answer = _last_answer(row)
            scores = {"stop_rate": float(ids[-1] in stop_ids), "length": len(ids), "repetition": repetition(ids)}
            scores |= reference_scores(self._text(ids), self._text(answer)) if answer else {}
            record = {"prompt": self.tokenizer.decode(prompt), "completion": self._text(ids), "scores": scores}
            records.append((prompt, ids, divergence, record | {"reference": self._text(answer)}))
        for prompt, ids, divergence, record in gathered(records):
            if divergence is not None:
                record["scores"]["divergence"] = sum(divergence) / len(ids)
            if len(self.records) < _WITH_TEACHER:
                self.shown_prompts.append(prompt)
                record["tokens"] = list(zip(self._pieces(ids), divergence or [0.0] * len(ids), strict=True))
            self.records.append(record)

    def _pieces(self, ids: list[int]) -> list[str]:
        """Each token's text. Decoded alone, a token can lose its space or hold part of a character."""
        texts = [self.tokenizer.decode(ids[:end]).rstrip("\ufffd") for end in range(len(ids) + 1)]
        return [after[len(before) :] for before, after in zip(texts, texts[1:], strict=False)]

    @torch.no_grad()
    def _divergences(self, prompts: list[list[int]], completions: list[list[int]]) -> list[list[float] | None]:
        trainer = self.trainer
        if trainer.teacher_model is None or self.source == "teacher":
            return [None] * len(prompts)
        rows = [trainer._layout.completed(*pair) for pair in zip(prompts, completions, strict=True)]
        batch = trainer._prepare_inputs(collate(trainer._layout, rows or [Row([0, 0], [IGNORE, IGNORE])]))
        weights = replace(trainer._weights(), ce=0.0, hidden=0.0)
        _, stats = trainer._objective(trainer.model, batch, weights, {"layers": 1}, Tally())
        return [part.tolist() for part in stats[:, 0].split(list(map(len, completions)))]

    def finish(self, name: str) -> dict[str, float]:
        """Write the records, and return the means: over tokens for the divergence, over rows for the rest."""
        trainer, sums = self.trainer, Tally()
        if trainer.teacher_model is not None and self.source == "student":
            known = trainer._teacher_samples
            if missing := [prompt for prompt in self.shown_prompts if tuple(prompt) not in known]:
                known |= dict(zip(map(tuple, missing), trainer._eval_completions(missing, "teacher"), strict=True))
            for record, prompt in zip(self.records, self.shown_prompts, strict=False):
                record["teacher"] = self._text(known[tuple(prompt)])
        with together():
            if trainer.args.should_save:
                step = trainer.state.global_step
                path = Path(trainer.args.output_dir, FOLDER, f"{name}-{step}.json")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(
                    json.dumps({"format_version": VERSION, "name": name, "step": step, "rows": self.records})
                )
        for scores in (record["scores"] for record in self.records):
            for key, value in scores.items():
                weight = scores["length"] if key == "divergence" else 1
                sums.add(key, value * weight, weight)
        return {key: total / count for key, (total, count) in sums.sums.items()}


def _last_answer(row: Row) -> list[int]:
    end = max((i + 1 for i, label in enumerate(row.labels) if label != IGNORE), default=0)
    start = max((i + 1 for i in range(end) if row.labels[i] == IGNORE), default=0)
    return row.labels[start:end]


def read_samples(run: Path) -> list[dict[str, Any]]:
    """A run's evaluations, in order of step."""
    found = [json.loads(path.read_text()) for path in sorted((run / FOLDER).glob("*.json"))]
    if any(samples["format_version"] != VERSION for samples in found):
        raise ValueError(f"The samples in {run} were written by a later gkd_plus. Upgrade the package.")
    return sorted(found, key=lambda samples: samples["step"])
