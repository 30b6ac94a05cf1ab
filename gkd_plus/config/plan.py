"""Everything about a run that is decided, and can be refused, before any weights load."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from ..core.distributed import note
from ..data.batching.batches import BatchesInHalves, CausalBatches, Seq2SeqBatches
from ..data.batching.collator import pad_id
from ..data.encode.lengths import least, position_limit
from ..data.formats import TEACHERS_ANSWER, Example, read_example
from ..generation.toolbox import Toolbox
from ..metrics.functions import Metric
from ..models.loading.compatibility import Compatibility, ModelInfo
from ..types import Row
from ..vision.reading import without_marks
from .options import TokenArguments, checked_columns
from .sampling_options import GenerationOptions
from .specs import RolloutSpec, TermSpec
from .teacher_entries import TeacherEntry, sources_of

if TYPE_CHECKING:
    from ..teachers.spec import Source, TeacherSpec


@dataclass
class Plan:
    args: TokenArguments
    student: ModelInfo
    student_kwargs: dict[str, Any]
    student_is_named: bool  # We load it, so nobody can have changed it since.
    processing_class: PreTrainedTokenizerBase | ProcessorMixin
    listed: list[TeacherEntry]  # The teachers as the options give them. Some may be made of others.
    teacher: "TeacherSpec"
    compatibility: Compatibility
    terms: list[TermSpec] = field(default_factory=list)
    rollouts: list[RolloutSpec] = field(default_factory=list)  # Each wraps the one before it.
    formatting_func: Callable[[dict], str] | None = None
    metrics: list[Metric] = field(default_factory=list)
    rewards: list[Metric] = field(default_factory=list)
    toolbox: Toolbox | None = None
    longest_prompt: int | None = None  # Of the training rows, if all are known.
    own_stop_ids: list[int] = field(default_factory=list)  # Those of the base, which an adapter cannot change.
    has_turns: bool = True  # False if the rows are seen to be text without a chat template.
    uses_cache: bool = True  # As the student's config said, before Trainer turned it off.
    _said: set[str] = field(default_factory=set)

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            note(message)

    @property
    def must_learn_to_stop(self) -> bool:
        """Whether turns end with a token that the student does not stop on, as for a base model."""
        return self.compatibility.new_end_of_turn and self.has_turns

    @property
    def generation(self) -> GenerationOptions | None:
        """None for a trainer that never samples."""
        return self.args if isinstance(self.args, GenerationOptions) else None

    @property
    def options(self) -> GenerationOptions:
        """A trainer that never samples has their defaults."""
        return self.generation or GenerationOptions(lmbda=0.0)

    @property
    def is_seq2seq(self) -> bool:
        return bool(self.student.config.is_encoder_decoder)

    @property
    def entries(self) -> list[TeacherEntry]:
        return list(sources_of(self.listed))

    @property
    def has_teacher(self) -> bool:
        return bool(self.entries)

    @property
    def sources(self) -> list["Source"]:
        return [route.reader.source for route in self.teacher.routes()]

    @property
    def rewrites_rows(self) -> bool:
        """Whether any teacher's rows are encoded apart from the student's."""
        return any(route.reader is not route.reader.source for route in self.teacher.routes())

    @property
    def teacher_changes(self) -> bool:
        return any(each.kind in ("live", "ema") for each in self.entries)

    @property
    def scores_any_row(self) -> bool:
        return self.has_teacher and not any(each.cache for each in self.entries)

    @property
    def generates(self) -> bool:
        return self.has_teacher and (self.options.lmbda > 0 or self.options.seq_kd)

    @property
    def samples_tokens(self) -> bool:
        return self.args.distillation_mode == "sampled_token"

    @property
    def batches(self) -> CausalBatches:
        if self.is_seq2seq:
            return Seq2SeqBatches(pad_id(self.student.tokenizer))
        multiple = self.args.pad_to_multiple_of  # TRL's `auto` is only settled once there is a student.
        kind = BatchesInHalves if hasattr(self.args, "max_completion_length") else CausalBatches
        return kind(pad_id(self.student.tokenizer), None if multiple == "auto" else multiple)

    def require(self, need: str, option: str) -> None:
        """Refuse `option` unless the teacher provides what it needs."""
        if self.has_teacher and need not in self.teacher.provides:
            raise ValueError(
                f"{option} needs `{need}` from the teacher, and this one provides only "
                f"{sorted(self.teacher.provides)}. Drop it, or see docs/guides/teachers.md for teachers that do."
            )

    @property
    def positions(self) -> int | None:
        """The most tokens in a row that the models take. A server's limit counts unless a length is asked for."""
        alike = (each.info.config for each in self.sources if each.info and not each.entry.align_tokenizers)
        as_they_are = [route.reader.source for route in self.teacher.routes() if route.reader is route.reader.source]
        served = () if getattr(self.args, "max_length", None) else (each.served_context for each in as_they_are)
        return least(position_limit(self.student.config, *alike), *served)

    @property
    def longest_sampled_row(self) -> int | None:
        may_grow = self.toolbox is not None and self.toolbox.factories  # By what an environment adds to a prompt.
        own = None if may_grow or self.longest_prompt is None else self.longest_prompt + self.options.max_new_tokens
        return least(own, self.args.max_length, self.positions)

    def _example_of(self, row: Row) -> Example | None:
        with suppress(ValueError):  # A custom collator's row may have no cells that we can read.
            columns = checked_columns(self.args.dataset_columns)
            if self.student.image_inputs is not None and (
                example := self.args.image_reader().read(row.columns, columns)
            ):
                return replace(example, messages=example.messages and without_marks(example.messages))
            if self.formatting_func is None:
                return read_example({**row.columns, TEACHERS_ANSWER: None}, columns)  # With its own answer.
        return None

    def question_of(self, row: Row) -> str:
        """The last thing that the row asks, without the chat template."""
        example = self._example_of(row)
        return (example and example.question) or self.student.tokenizer.decode(row.prompt, skip_special_tokens=True)

    def answer_of(self, row: Row) -> str | None:
        """The row's last answer as it was written, since `max_length` may have cut its tokens."""
        example, ids = self._example_of(row), row.last_answer
        written = example and example.answer
        return (written or self.student.tokenizer.decode(ids, skip_special_tokens=True)).strip() or None
