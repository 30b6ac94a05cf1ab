"""Writes the answers that are worth training on, in the order of the questions."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from ..core.distributed import note
from ..data.messages import read_message
from ..metrics.functions import Metric, Sample
from .journal import Journal
from .questions import Answer, Question

KEPT = "kept"


@dataclass(frozen=True)
class Filter:
    metric: Metric | None
    min_score: float
    keep_unfinished: bool

    def verdicts(self, pairs: list[tuple[Question, Answer]]) -> list[str]:
        """For each answer, `KEPT` or why it is not."""
        scores: list[float | None] = [self.min_score] * len(pairs)
        if self.metric is not None:
            scores = self.metric.scores([_sample(question, answer) for question, answer in pairs])
        return [self._verdict(answer, score) for (_, answer), score in zip(pairs, scores, strict=True)]

    def _verdict(self, answer: Answer, score: float | None) -> str:
        if not answer.finished and not self.keep_unfinished:
            return "left out as unfinished (see --max_new_tokens and --keep_unfinished)"
        if not answer.message["content"] and "tool_calls" not in answer.message:
            return "left out as empty"
        try:
            read_message(answer.message, 1, has_own_nulls=True)
        except ValueError:
            return "left out, since a tool call's arguments are not a JSON object"
        if score is None:
            return "left out, since the metric does not apply to them"
        return KEPT if score >= self.min_score else f"left out for a score below {self.min_score:g}"


def _sample(question: Question, answer: Answer) -> Sample:
    asked = [turn["content"] for turn in question.turns if turn["role"] == "user"]
    texts = asked[-1] if asked else "", answer.message["content"]
    return Sample(*texts, [], question.reference, question.cells, [answer.message])


def write_output(path: Path, questions: Iterator[Question], journal: Journal, keep: Filter) -> Counter[str]:
    """Returns how many answers got each verdict."""
    counts: Counter[str] = Counter()
    answered = ((each, journal.answer(each.key)) for each in questions if each.key in journal)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        while pairs := list(islice(answered, 64)):
            for (question, answer), verdict in zip(pairs, keep.verdicts(pairs), strict=True):
                counts[verdict] += 1
                if verdict == KEPT:
                    file.write(json.dumps(question.answered(answer.message), ensure_ascii=False, default=str) + "\n")
    if path.exists() and not _opens_with(partial, path):
        # Under such a name it is not read as data.
        names = (path.with_name(f"{path.name}.earlier-{number}") for number in count(1))
        aside = path.rename(next(name for name in names if not name.exists()))
        note(f"{path} was edited, or held other answers. It is written anew, and what it held is now in {aside}.")
    partial.replace(path)
    return counts


def _opens_with(new: Path, old: Path) -> bool:
    with new.open("rb") as file, old.open("rb") as lines:
        return all(line == file.readline() for line in lines)
