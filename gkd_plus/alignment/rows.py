"""A student's row as a teacher with another tokenizer sees it: in its own template, with the student's answers."""

from dataclasses import dataclass, field, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..data.encode.episodes import TURNS, TemplateDefaults, between_turns, end_of_a_call, results_of
from ..data.encode.lengths import cut_middle
from ..data.encode.teacher_prompt import TeacherPrompt, answer_places, paired_answers
from ..losses.functional import IGNORE
from ..losses.pooled import Chunk
from ..types import FILLER, Row
from ..vision.pictures import Picture
from .aligner import Aligner
from .retelling import Retelling, Turn
from .translation import Link


@dataclass
class AlignedRow:
    """The teacher's `row` has a label only where one of the `chunks` reads it."""

    row: Row
    chunks: list[Chunk] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)  # One for each chunk, with places in the two whole rows.
    due: int = 0  # The student's targets, without those that only its template has.

    @property
    def reached(self) -> int:
        """How many of the student's targets get a signal."""
        return sum(chunk.size(0) for chunk in self.chunks)


@dataclass(frozen=True)
class _Answer:
    context: list[int]  # The teacher's tokens since the last answer.
    places: range  # In the student's row.
    closing: list[int] = field(default_factory=list)
    rendered: list[int] | None = None  # What the teacher's template makes of a data set's turn, if it fits.


@dataclass(frozen=True)
class RowAligner:
    aligner: Aligner
    prompt: TeacherPrompt  # With the teacher's tokenizer and budget.
    students_tokenizer: PreTrainedTokenizerBase
    students_defaults: TemplateDefaults

    def is_chat(self, row: Row) -> bool:
        example = self.prompt.encoder.read(row.columns)
        return example is None or (example.text is None and example.prompt is None)

    def asked(self, row: Row) -> Row:
        """For the teacher to answer."""
        ids = self.prompt.encoded(row.columns).prompt_ids if self.is_chat(row) else self._plain(row, row.prompt)
        return Row(ids, [IGNORE] * len(ids), ids, row.source, row.columns, images=self._images(row))

    def for_student(self, row: Row, asked: Row, ids: list[int]) -> list[int]:
        """The teacher's answer `ids` to the row that it was `asked`, as the student would write it."""
        if not self.is_chat(row):
            return self.aligner.to_student(ids, in_turn=False).ids
        retelling = Retelling(self.aligner.to_student, self._options(row, self.students_defaults))
        return retelling.after(row.prompt, Turn(ids, asked.prompt))

    def _options(self, row: Row, defaults: TemplateDefaults) -> dict[str, Any]:
        """What a model's chat template is given for this row."""
        example = replace(self.prompt.encoder, defaults=defaults).read(row.columns)
        return example.template_kwargs if example else {}

    def _images(self, row: Row) -> tuple[Picture, ...]:
        return self.prompt.encoder.images_of(row.columns)

    def __call__(self, row: Row) -> AlignedRow:
        if not row.supervised:
            return AlignedRow(FILLER)
        ids: list[int] = []
        result, read, done = AlignedRow(FILLER), set[int](), 0
        in_turn, limit = self.is_chat(row), self.prompt.encoder.budget.length
        to_teacher = Retelling(self.aligner.to_teacher, self._options(row, self.prompt.encoder.defaults))
        for answer in self._answers(row, in_turn):
            ids += answer.context
            own = row.input_ids[answer.places.start : answer.places.stop]
            if in_turn:
                turn = Turn(own, row.input_ids[: answer.places.start])
                ids, translation = to_teacher(turn, ids, answer.closing, answer.rendered)
            else:
                translation = self.aligner.to_teacher(own, in_turn=False)
            for link in translation.links:
                source, target = _moved(link.source, answer.places.start), _moved(link.target, len(ids))
                if target.stop <= limit:
                    result.chunks.append(self.aligner.chunk(link, (own, translation.ids), done))
                    result.links.append(Link(source, target, link.opens))
                    read.update(target[: result.chunks[-1].size(1)])
            ids += translation.ids
            done += len(own)
            result.due += len(own) - translation.of_template
        labels = [token if place in read else IGNORE for place, token in enumerate(ids[:limit])]
        return replace(result, row=Row(ids[:limit], labels, [], row.source, row.columns, images=self._images(row)))

    def _answers(self, row: Row, in_turn: bool) -> list[_Answer]:
        if not in_turn:
            (places,) = answer_places(row.labels)
            return [_Answer(self._plain(row, row.input_ids[: places.start]), places)]
        own = self.prompt.encoded(row.columns)
        if row.source != "dataset":
            encoder, stops = self.prompt.encoder, self.aligner.sides[1].stops
            results = [each for each in results_of(row.columns.get(TURNS, [])) if each]
            gaps = [between_turns(encoder.tokenizer, each, encoder.defaults.kwargs, stops) for each in results]
            closings = [end_of_a_call(encoder.tokenizer, encoder.defaults.kwargs, stops) for _ in gaps]
            parts = zip([own.prompt_ids, *gaps], answer_places(row.labels), [*closings, []], strict=True)
            return [_Answer(*each) for each in parts]
        answers, done = [], 0
        for ours, theirs in paired_answers(row, own):
            turn = own.input_ids[theirs.start : theirs.stop]
            closing = turn[self.aligner.to_teacher.target.end_of(turn) :]
            answers.append(_Answer(own.input_ids[done : theirs.start], ours, closing, turn if closing else None))
            done = theirs.stop
        return answers

    def _plain(self, row: Row, ids: list[int]) -> list[int]:
        """Without a template, the teacher gets the very text that the student has before its first target."""
        encoder, tokenizer = self.prompt.sampling_encoder, self.prompt.encoder.tokenizer
        text = self.students_tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        own = encoder.opening + encoder.tokenize([self.prompt.plain(row.columns, text)])[0].ids
        start = self.aligner.to_teacher.target.stop if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        return cut_middle(own, encoder.budget.prompt_room()) or [start]


def _moved(places: range, by: int) -> range:
    return range(places.start + by, places.stop + by)
