"""A run's evaluation rows and metrics, from its stored samples, put to any runtime."""

import statistics
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path

from jinja2 import TemplateError

from ..core.distributed import note
from ..data.messages import Message
from ..evaluation.samples import sample_scores
from ..generation.settings import Ids
from ..metrics.functions import ACCEPTANCE, Metric, resolve_metrics, sample_of
from ..models.loading.compatibility import ModelInfo
from ..report.results import read_run
from ..report.stored import Stored, read_samples
from ..types import Row
from .runtime import TIMED_TOKENS, Runtime
from .student import setting_of


@dataclass(frozen=True)
class Exam:
    student: ModelInfo
    records: list[Stored]  # As the run stored them.
    metrics: list[Metric]
    room: int

    @property
    def prompts(self) -> Ids:
        """An earlier release stored only their text."""
        return [record.get("prompt_ids") or self._ids(record["prompt"]) for record in self.records]

    @property
    def context(self) -> int:
        return max(map(len, self.prompts)) + max(self.room, TIMED_TOKENS) + 8

    def _ids(self, text: str) -> list[int]:
        return list(self.student.tokenizer(text, add_special_tokens=False)["input_ids"])

    def check(self, runtime: Runtime) -> None:
        """Raises unless the runtime makes the ids of training out of the rows' texts and turns."""
        tokenizer = self.student.tokenizer
        for text in {text for record in self.records for text in (record["prompt"], record["reference"]) if text}:
            self._refuse_if_other("tokenizer", runtime.token_ids(text), self._ids(text))
        for turns in _conversations(self.records[0].get("question") or "Hi") if tokenizer.chat_template else ():
            with suppress(TemplateError):  # It takes no such turns.
                text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
                self._refuse_if_other("chat template", runtime.prompt_ids(turns), self._ids(text))

    def _refuse_if_other(self, what: str, given: list[int], wanted: list[int]) -> None:
        if given != wanted:
            at, decode = len(commonprefix([given, wanted])), self.student.tokenizer.decode  # type: ignore[type-var]
            raise ValueError(
                f"The export's {what} gives other ids than training did: after {decode(wanted[:at])[-40:]!r} come "
                f"{given[at : at + 5]}, and not {wanted[at : at + 5]}, which is {decode(wanted[at : at + 5])!r}. "
                "Nothing was written. Try a newer runtime, or `--format hf`."
            )

    def scored(self, answers: Ids, metrics: list[Metric]) -> list[Stored]:
        """It needs no other rank."""
        samples = []
        for prompt, record, ids in zip(self.prompts, self.records, answers, strict=True):
            row = Row([], [], prompt, columns=record.get("columns", {})).completed(ids, "student")
            question = record.get("question") or record["prompt"]
            samples.append(sample_of(row, question, record["reference"] or None, self.student.tokenizer))
        scored = zip(samples, sample_scores(samples, metrics, set(self.student.stop_ids), {}), strict=True)
        return [{"completion": x.completion, "reference": x.reference or "", "scores": own} for x, own in scored]

    def taken_by(self, runtime: Runtime, unquantised: Ids | None = None) -> tuple[Stored, Ids]:
        """A line of the report's table, and the answers."""
        prompts, stops = self.prompts, set(self.student.stop_ids)
        answers = runtime.answers(prompts, self.room)
        if unquantised is not None and any(stops.intersection(ids[:-1]) for ids in answers):
            raise ValueError("The export writes on after one of the student's stop tokens. Nothing was written.")
        speed, (parameters, size) = runtime.tokens_a_second(prompts[0]), runtime.size()
        line = {
            "runtime": runtime.name,
            "rows": self.scored(answers, self.metrics),
            "parameters": parameters,
            "bytes": size,
        }
        line |= {"bits_a_weight": 8 * size / parameters, "tokens_a_second": speed}
        return line | ({} if unquantised is None else _agreement(answers, unquantised)), answers


def _conversations(question: str) -> list[list[Message]]:
    asked, system = {"role": "user", "content": question}, {"role": "system", "content": "Be brief."}
    return [[asked], [system, asked], [asked, {"role": "assistant", "content": "Yes."}, asked]]


def _agreement(answers: Ids, unquantised: Ids) -> Stored:
    """Tokens count only up to an answer's first difference, since after it the two models read different texts."""
    same = [ours == theirs for ours, theirs in zip(answers, unquantised, strict=True)]
    shared = sum(len(commonprefix(pair)) for pair in zip(answers, unquantised, strict=True))  # type: ignore[type-var]
    return {"same_answers": statistics.fmean(same), "same_tokens": shared / (shared + same.count(False))}


def exam_of(run: Path, student: ModelInfo, general: list[str]) -> Exam:
    """A folder without samples gets the `general` questions, which show all but a task score."""
    found = read_run(run) if read_samples(run) else None
    has_tools = setting_of(run, "tools") or setting_of(run, "environment_factory")
    if found is None or (column := found.column("student")) is None or has_tools:
        why = "An export is run without tools" if has_tools else f"{run} has no samples from `eval_metrics`"
        note(f"{why}, so there is no task score, and answers are compared on {len(general)} general questions.")
        render = student.tokenizer.apply_chat_template if student.tokenizer.chat_template else None
        texts = [
            render(_conversations(x)[0], tokenize=False, add_generation_prompt=True) if render else x for x in general
        ]
        return Exam(student, [{"prompt": text, "reference": ""} for text in texts], [], TIMED_TOKENS)
    room = max(row.get("max_new_tokens", row["scores"]["length"]) for row in column.rows)
    exam, own = (
        Exam(student, column.rows, [], room),
        {x.rpartition(":")[2]: x for x in setting_of(run, "eval_metrics") or ()},
    )
    for name in found.task_metrics:
        try:
            if name == ACCEPTANCE:
                raise ValueError("It needs the teacher.")
            metric = resolve_metrics([own.get(name, name)])
            exam.scored([row.get("ids", []) for row in column.rows], metric)
            exam.metrics.extend(metric)
        except ValueError as error:
            note(f"The metric `{name}` cannot be computed from the stored samples, and is left out. {error}")
    return exam
