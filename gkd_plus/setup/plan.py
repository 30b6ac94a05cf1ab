"""Everything about a run that is decided, and can be refused, before any weights load."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, cast

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from ..data.batches import BatchesInHalves, CausalBatches, Seq2SeqBatches
from ..data.collator import pad_id
from ..data.formats import Example, read_example
from ..data.images import without_marks
from ..data.lengths import least, position_limit
from ..distributed import note
from ..evaluation.metrics import Metric
from ..losses.features import LayerMap
from ..rollouts.toolbox import Toolbox
from ..teachers.cached import Split
from ..teachers.compatibility import Compatibility, ModelInfo
from ..teachers.routed import THROUGH_ROUTING, teacher_id
from ..types import WHOLE_LOGITS, Row
from .options import GenerationOptions, TokenArguments, checked_columns
from .teacher_plan import TeacherPlan


@dataclass
class Plan:
    args: TokenArguments
    student: ModelInfo
    student_kwargs: dict[str, Any]
    teachers: list[TeacherPlan]
    compatibility: Compatibility
    processing_class: PreTrainedTokenizerBase | ProcessorMixin
    student_is_named: bool  # We load it, so nobody can have changed it since.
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
    def has_teacher(self) -> bool:
        return bool(self.teachers)

    @property
    def teacher_ids(self) -> tuple[str, ...]:
        """Empty unless the rows choose their teachers."""
        return tuple(each.id for each in self.teachers if each.id is not None)

    @property
    def teacher_name(self) -> str | None:
        return " and ".join(each.name for each in self.teachers) or None

    @property
    def provides(self) -> frozenset[str]:
        """What all the teachers give, through any routing and any prompt of their own."""
        provides = (
            frozenset.intersection(*(each.provides for each in self.teachers)) if self.teachers else frozenset[str]()
        )
        provides &= THROUGH_ROUTING if self.teacher_ids else provides
        return provides - {WHOLE_LOGITS} if self.rewrites_rows else provides

    @property
    def prompts_teacher(self) -> bool:
        return self.generation is not None and self.generation.prompts_teacher

    @property
    def rewrites_rows(self) -> bool:
        """Whether any teacher's rows are encoded apart from the student's."""
        return self.prompts_teacher or any(map(self.has_own_template, self.teachers))

    def has_own_template(self, teacher: TeacherPlan) -> bool:
        return teacher.aligner is not None or bool(self.student.eyes and teacher.info and not teacher.kind)

    @property
    def options(self) -> GenerationOptions:
        """A trainer that never samples has their defaults."""
        return self.generation or GenerationOptions(lmbda=0.0)

    @property
    def teacher_changes(self) -> bool:
        return any(each.kind in ("live", "ema") for each in self.teachers)

    @property
    def scores_any_row(self) -> bool:
        return self.has_teacher and not self.args.teacher_cache_dir

    @property
    def generates(self) -> bool:
        return (
            self.has_teacher and self.generation is not None and (self.generation.lmbda > 0 or self.generation.seq_kd)
        )

    @property
    def samples_tokens(self) -> bool:
        return self.args.distillation_mode == "sampled_token"

    @property
    def layer_maps(self) -> dict[str, LayerMap]:
        maps = {
            "layers": self.args.hidden_layer_map,
            "encoder_layers": getattr(self.args, "encoder_hidden_layer_map", None),
        }
        return cast(dict[str, LayerMap], maps)  # The configs have parsed any that was given as text.

    @property
    def batches(self) -> CausalBatches:
        if self.student.config.is_encoder_decoder:
            return Seq2SeqBatches(pad_id(self.student.tokenizer))
        multiple = self.args.pad_to_multiple_of  # TRL's `auto` is only settled once there is a student.
        kind = BatchesInHalves if hasattr(self.args, "max_completion_length") else CausalBatches
        return kind(pad_id(self.student.tokenizer), None if multiple == "auto" else multiple)

    def require(self, need: str, option: str) -> None:
        """Refuse `option` unless the teacher provides what it needs."""
        if self.has_teacher and need not in self.provides:
            raise ValueError(
                f"{option} needs `{need}` from the teacher, and this one provides only {sorted(self.provides)}. Drop "
                "it, or see in docs/teachers.md which teachers provide that."
            )

    @property
    def positions(self) -> int | None:
        """The most tokens in a row that the models take. A server's limit counts unless a length is asked for."""
        own = position_limit(self.student.config, *(t.info.config for t in self.teachers if t.info and not t.aligner))
        if self.rewrites_rows or getattr(self.args, "max_length", None):
            return own
        return least(own, *(each.served_context for each in self.teachers))

    @property
    def longest_sampled_row(self) -> int | None:
        may_grow = self.toolbox is not None and self.toolbox.factories  # By what an environment adds to a prompt.
        own = None if may_grow or self.longest_prompt is None else self.longest_prompt + self.options.max_new_tokens
        return least(own, self.args.max_length, self.positions)

    @property
    def teachers_length(self) -> int | None:
        """The most tokens in a row that a teacher gets."""
        if not self.rewrites_rows:
            return least(getattr(self.args, "max_length", None), self.positions)
        if self.options.teacher_max_length:
            configs = (each.info.config for each in self.teachers if each.info)
            return least(self.options.teacher_max_length, position_limit(*configs))
        return least(*(each.context for each in self.teachers))

    def splits_for(self, teacher: TeacherPlan, splits: list[Split]) -> list[Split]:
        """With only that teacher's rows."""
        if teacher.id is None:
            return splits
        return [split.keeping(lambda row: teacher_id(row.columns, self.teacher_ids) == teacher.id) for split in splits]

    def _example_of(self, row: Row) -> Example | None:
        with suppress(ValueError):  # A custom collator's row may have no cells that we can read.
            columns = checked_columns(self.args.dataset_columns)
            if self.student.eyes is not None and (example := self.args.image_reader().read(row.columns, columns)):
                return replace(example, messages=example.messages and without_marks(example.messages))
            if self.formatting_func is None:
                return read_example(row.columns, columns)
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
