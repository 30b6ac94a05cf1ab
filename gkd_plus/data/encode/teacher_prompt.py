"""A row as a teacher sees it that has a prompt, a template or an image processor of its own."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby

from ...losses.functional import IGNORE
from ...types import FILLER, Row, Seq2SeqRow
from ..findings import LEFT_OUT, LOST, SPECIAL, TEACHER_CUT, finding
from ..formats import Example, Item, cells_of, unpack
from ..messages import Message, RowError, with_system_prompt
from .causal import CausalEncoder
from .encoder import Encoded, Encoder, refuse_unshared
from .lengths import Budget

_MARK = "GKD7QP"


@dataclass(frozen=True)
class TeacherPrompt:
    """The row's text is encoded once more with the additions. Its targets stay the very tokens that the student has."""

    encoder: Encoder  # With the teacher's own budget.
    sampling_encoder: Encoder  # For a row without an answer, which leaves room for a sample in any run.
    system: str | None
    template: str | None  # For the last thing that the row asks.
    column: str | None  # The one that holds the privileged context.
    students: Budget  # It bounds a sample.
    must_fit: bool  # Whether a row that the teacher has no room for is refused.
    may_cut: bool = False  # Whether the user has asked for a length.

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column.strip().lower(),) if self.column else ()

    def __call__(self, cells: Item, encoded: Encoded) -> set[str]:
        """Checks a row before training, and returns what does not reach the teacher as it was written."""
        if self._is_plain_text(cells):
            return set()
        self._refuse_if_student_sees_it(cells)
        own, budget = self.encoded(cells), self.encoder.budget
        if self.must_fit:
            row = Row(encoded.input_ids, encoded.labels, encoded.prompt_ids)
            sample = min(budget.new_tokens, self.students.length - len(row.prompt))
            length = max(len(_with_targets_of(row, own).input_ids), len(own.prompt_ids) + sample)
            if length > budget.length:
                raise RowError(_too_long(f"{length - budget.length:,} tokens"))
        elif isinstance(self.encoder, CausalEncoder):
            paired_answers(Row(encoded.input_ids, encoded.labels), own)
        added = own.findings - encoded.findings
        found = {each for each in added if each.startswith(SPECIAL)} | ({TEACHER_CUT} if own.cut_prompt else set())
        if own.cut_prompt and not self.may_cut:
            why = (
                "the teacher has no room for its own prompt. Shorten them, or set `teacher_max_length` to have it cut."
            )
            found.add(finding(LEFT_OUT, why))
        if finding(LOST, "system turns") in added:
            raise RowError(
                "the chat template leaves out `teacher_system_prompt`. Put its text into `teacher_prompt_template`."
            )
        return found

    def _is_plain_text(self, cells: Item) -> bool:
        """Which has no template, and to which nothing is added."""
        example = None if self.system or self.template else self.encoder.read(cells)
        return example is not None and example.text is not None

    def _refuse_if_student_sees_it(self, cells: Item) -> None:
        """Some formats have such a column in their prompt, as Dolly has `context`."""
        marked = {
            name: _MARK if str(name).strip().lower() in self.columns else x for name, x in cells_of(cells).items()
        }
        example = None
        with suppress(RowError):  # The mark is not what the column must hold.
            example = self.encoder.read(marked) if self.column else None
        asked = [turn["content"] for turn in example.messages or () if turn["role"] != "assistant"] if example else []
        if example and _MARK in "".join([example.prompt or "", *asked]):
            raise RowError(
                f"its `{self.column}` is part of the student's prompt too. Name the student's columns without it, such "
                "as `dataset_columns: {question: instruction, answer: response}`."
            )

    def seen(self, row: Row) -> Row:
        if row.source == "filler":
            return FILLER if row.images else row  # It would not know the student's tokens for an image.
        if self._is_plain_text(row.columns):
            return row
        own = self.encoded(row.columns)
        if isinstance(row, Seq2SeqRow):
            return replace(row, input_ids=own.input_ids, prompt=own.prompt_ids, collated=None)
        images = self.encoder.images_of(row.columns)
        if row.source == "dataset":
            return replace(_with_targets_of(row, own), images=images)
        answer = Row([], [], own.prompt_ids).completed(row.input_ids[len(row.prompt) :], row.source)
        labels = answer.labels[: len(own.prompt_ids)] + row.labels[len(row.prompt) :]
        return replace(answer, labels=labels, columns=row.columns, images=images)

    def encoded(self, cells: Item) -> Encoded:
        example = self.encoder.read(cells)
        if example is None or (example.messages is None and example.prompt is None):
            raise RowError(
                "the teacher's own prompt or template needs a row with turns or a `prompt`. It cannot be added to "
                "plain text, to token ids, or to the rows of a custom `data_collator`."
            )
        example = self._rewritten(example, self._context(cells))
        answered = example.completion or (example.messages and example.messages[-1]["role"] == "assistant")
        encoder = self.encoder if answered else self.sampling_encoder
        draft = encoder.draft(example)
        encoded = encoder.finish(example, draft, encoder.tokenize(draft.texts))
        if not encoded.input_ids:
            raise RowError(_too_long("a prompt"))
        refuse_unshared(set(encoded.input_ids), self.encoder.tokenizer, self.encoder.vocab, self.encoder.student_only)
        encoded.findings |= draft.findings
        return encoded

    def plain(self, cells: Item, prompt: str) -> str:
        """The teacher's version of a prompt that has no template."""
        return self._rewritten(Example("prompt", prompt=prompt), self._context(cells)).prompt or ""

    def _context(self, cells: Item) -> str:
        if not self.column:
            return ""
        filled = unpack(cells)
        if (value := filled.get(self.columns[0])) is None:
            raise RowError(
                f"its `{self.column}` is missing or blank, and it has only {list(filled)}. Fill it, or correct "
                "`privileged_context_column`."
            )
        if isinstance(value, list):  # Passages, or the turns of a worked example.
            return "\n".join(_text(each.get("content", each) if isinstance(each, dict) else each) for each in value)
        return _text(value)

    def _rewritten(self, example: Example, context: str) -> Example:
        def asked(text: str) -> str:
            return self.template.format(prompt=text, privileged_context=context) if self.template else text

        if example.messages is None:
            return replace(example, prompt="\n\n".join(filter(None, [self.system, asked(example.prompt or "")])))
        turns: list[Message] = [dict(turn) for turn in example.messages]
        last = next((turn for turn in reversed(turns) if turn["role"] == "user"), None)
        if last is None and self.template:
            raise RowError("it has no user turn for `teacher_prompt_template` to fill in.")
        if last is not None:
            last["content"] = asked(last["content"])
        return replace(example, messages=with_system_prompt(turns, self.system))


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _too_long(what: str) -> str:
    return (
        f"in its own encoding the teacher would get {what} beyond its budget. Raise `teacher_max_length` or the "
        "server's length, or lower `max_length` or `max_new_tokens`."
    )


def answer_places(labels: list[int]) -> list[range]:
    """The stretches of labels that get a loss."""
    groups = groupby(range(len(labels)), lambda index: labels[index] != IGNORE)
    return [range(run[0], run[-1] + 1) for run in (list(group) for supervised, group in groups if supervised)]


def paired_answers(row: Row, own: Encoded) -> list[tuple[range, range]]:
    """The places of each answer in the student's row and in the teacher's. The student may have lost older turns."""
    wanted, found = answer_places(row.labels), answer_places(own.labels)
    if len(found) < len(wanted):
        raise RowError(_too_long("earlier answers") if own.cut_prompt else "it has a loss outside its answers.")
    return list(zip(wanted, found[len(found) - len(wanted) :], strict=True))


def _with_targets_of(row: Row, own: Encoded) -> Row:
    """The teacher's tokens, with the row's answers in place of its own."""
    ids: list[int] = []
    labels: list[int] = []
    done = 0
    for ours, theirs in paired_answers(row, own):
        ids += own.input_ids[done : theirs.start] + row.input_ids[ours.start : ours.stop]
        labels += [IGNORE] * (theirs.start - done) + row.labels[ours.start : ours.stop]
        done = theirs.stop
    if not ids:
        ids, labels = own.prompt_ids, [IGNORE] * len(own.prompt_ids)
    return Row(ids, labels, own.prompt_ids, row.source, row.columns)
