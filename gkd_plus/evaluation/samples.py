"""Evaluation on a model's own samples. It needs no trainer: only something that answers rows, and the metrics."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ..core.distributed import gathered, together
from ..metrics.functions import ACCEPTANCE, Metric, OwnMetric, Sample, sample_of
from ..metrics.json_fields import field_names, field_scores
from ..metrics.labels import MACRO_F1
from ..metrics.text import behaviour, reference_scores, without_reasoning
from ..report.results import OVER_TOKENS, confusion_of, corpus_score_of
from ..report.stored import Stored
from ..types import Row

SHOWN = 8  # So many rows also get each token's divergence, and the teacher's own answer.
_WITH_IMAGES, _IMAGES_A_ROW = 200, 8  # About so many rows keep small copies of their first images.

_BEFORE = 40  # Characters that are kept of what precedes a token.


class Judged(NamedTuple):
    """What the teacher says of one token of a sample."""

    divergence: float
    preferred: int  # Its own likeliest token there, or -1 if that is not known.
    acceptance: float | None = None  # The chance that it accepts the student's draft there.


Sampler = Callable[[Sequence[Row]], list[Row]]  # The same rows, each with a model's answer.
Judge = Callable[[list[Row]], list[list[Judged]]]  # For each of a row's targets.


@dataclass(frozen=True)
class Task:
    """How a row and its sample are read."""

    tokenizer: PreTrainedTokenizerBase
    stop_ids: set[int]
    question_of: Callable[[Row], str]
    answer_of: Callable[[Row], str | None]
    stand_ins: Callable[[Sequence[Row]], list[str]] | None = None  # Gives the references, if no row has an answer.
    group_of: Callable[[Row], str] | None = None
    extras: Callable[[], Mapping[str, object]] = field(default=dict)  # More arguments for a user's metric.


def evaluate(
    sampler: Sampler,
    batches: Iterable[Sequence[Row]],
    metrics: Sequence[Metric],
    task: Task,
    judge: Judge | None = None,
) -> list[Stored]:
    """One record for each row of all ranks. All ranks must call this, with as many batches, which may be empty."""
    records: list[Stored] = []
    named = {name for each in metrics if isinstance(each, OwnMetric) for name in each.named_columns}
    for rows in batches:
        answered = sampler(rows)
        references = task.stand_ins(rows) if task.stand_ins else [task.answer_of(row) for row in rows]
        judged = judge(answered) if judge else [[] for _ in rows]
        samples = [
            sample_of(row, task.question_of(row), reference, task.tokenizer)
            for row, reference in zip(answered, references, strict=True)
        ]
        with together():  # A user's function may raise on one rank alone.
            scored = zip(
                rows, samples, sample_scores(samples, metrics, task.stop_ids, task.extras()), judged, strict=True
            )
            own = [_record(*each, task, number=len(records)) for each in scored]
        for record, sample in zip(own, samples, strict=True) if named else ():  # To score an export with.
            cells = {name: cell for name, cell in sample.columns.items() if name in named}
            record["columns"] = json.loads(json.dumps(cells, default=str))
        records += gathered(own)
    for record in records[SHOWN:]:
        record.pop("tokens", None)
    for record in records if field_names([record["reference"] for record in records]) else ():
        record["scores"] |= field_scores(record["completion"], record["reference"])
    return records


def means(records: Sequence[Stored], by_group: Sequence[str]) -> dict[str, float]:
    """All that is logged of these records. The metrics `by_group` also get a mean for each group."""
    found, groups = _means(records), defaultdict(list)
    if (confusion := confusion_of(records)) is not None:
        found.setdefault(MACRO_F1, confusion.macro_f1)
    found |= {name: score.mean for name in found if (score := corpus_score_of(records, name))}
    for record in records:
        for name in by_group if "group" in record else ():
            if name in record["scores"]:
                groups[f"{name}/{record['group']}"].append(record["scores"][name])
    return found | {name: statistics.fmean(values) for name, values in sorted(groups.items())}


def _means(records: Sequence[Stored]) -> dict[str, float]:
    """One that covers only some rows says how many."""
    weighted: dict[str, list[tuple[float, float]]] = {}
    for scores in (record["scores"] for record in records):
        for key, value in scores.items():
            weighted.setdefault(key, []).append((value, scores["length"] if key in OVER_TOKENS else 1))
    found = {key: sum(v * w for v, w in pairs) / sum(w for _, w in pairs) for key, pairs in weighted.items()}
    return found | {f"{key}_rows": len(pairs) for key, pairs in weighted.items() if len(pairs) < len(records)}


def sample_scores(
    samples: list[Sample], metrics: Sequence[Metric], stop_ids: set[int], extras: Mapping[str, object]
) -> list[dict[str, float]]:
    scores = [behaviour(each.ids, stop_ids) for each in samples]
    for own, each in zip(scores, samples, strict=True):
        own |= {} if each.reference is None else reference_scores(each.answer, without_reasoning(each.reference))
    for metric in metrics if samples else ():
        for own, value in zip(scores, metric.scores(samples, extras), strict=True):
            own.pop(metric.name, None)  # A user's function may have the name of a usual measure.
            own |= {} if value is None else {metric.name: value}
    return scores


def _record(
    row: Row, sample: Sample, scores: dict[str, float], judged: list[Judged], task: Task, number: int
) -> Stored:
    """`number` is that of the records before this row's batch."""
    divergence = [each.divergence for each in judged]
    scores |= {"divergence": sum(divergence) / len(sample.ids)} if divergence else {}
    accepted = [each.acceptance for each in judged if each.acceptance is not None]
    scores |= {ACCEPTANCE: statistics.fmean(accepted)} if accepted else {}
    record: Stored = {
        "prompt": task.tokenizer.decode(row.prompt),
        "prompt_ids": row.prompt,
        "question": sample.question,
    }
    record |= {
        "completion": sample.completion,
        "ids": sample.ids,
        "reference": sample.reference or "",
        "scores": scores,
    }
    if task.group_of is not None:
        record["group"] = task.group_of(row)
    if judged and all(each.preferred >= 0 for each in judged):
        record["departure"] = _departure(sample.ids, [each.preferred for each in judged], task.tokenizer)
    if row.images and number < _WITH_IMAGES:
        record["images"] = [image.thumbnail() for image in row.images[:_IMAGES_A_ROW]]
    if number < SHOWN:
        pieces = _pieces(sample.ids, task.tokenizer)
        record["tokens"] = list(zip(pieces, divergence or [0.0] * len(pieces), strict=True))
    return record | ({"reference_is_teachers": True} if sample.reference and task.stand_ins else {})


def _departure(ids: list[int], preferred: list[int], tokenizer: PreTrainedTokenizerBase) -> Stored | None:
    """The first token in whose place the teacher would have written another."""
    for place, (own, other) in enumerate(zip(ids, preferred, strict=True)):
        if own != other:
            before = tokenizer.decode(ids[:place])[-_BEFORE:]
            return {"before": before, "wrote": tokenizer.decode([own]), "preferred": tokenizer.decode([other])}
    return None


def _pieces(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Each token's text. Decoded alone, a token can lose its space or hold part of a character."""
    texts = [tokenizer.decode(ids[:end]).rstrip("\ufffd") for end in range(len(ids) + 1)]
    return [after[len(before) :] for before, after in zip(texts, texts[1:], strict=False)]
