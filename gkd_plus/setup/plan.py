"""Everything about a run that is decided, and can be refused, before any weights load."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, cast

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from ..alignment.rows import RowAligner
from ..data.batches import CausalBatches, Seq2SeqBatches
from ..data.causal_encoding import CausalEncoder
from ..data.collator import pad_id
from ..data.encoding import Encoder, TeachersCheck
from ..data.episodes import TemplateDefaults
from ..data.formats import Example, read_example
from ..data.images import without_marks
from ..data.lengths import Budget, least, position_limit
from ..data.prepare import Rows, prepare_dataset
from ..data.seq2seq_encoding import Seq2SeqEncoder
from ..data.teacher_prompt import TeacherPrompt
from ..data.vision_encoding import VisionEncoder
from ..evaluation.metrics import Metric
from ..losses.features import LayerMap
from ..rollouts.toolbox import Toolbox
from ..teachers.cached import Split
from ..teachers.compatibility import Compatibility, ModelInfo
from ..teachers.routed import THROUGH_ROUTING, ForItsRows, KnownTeacher, teacher_id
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
    uses_cache: bool = True  # As the student's config said, before Trainer turned it off.

    @property
    def must_learn_to_stop(self) -> bool:
        """Whether turns end with a token that the student does not stop on, as for a base model."""
        return self.compatibility.new_end_of_turn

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
        return self.prompts_teacher or any(map(self._has_own_template, self.teachers))

    def _has_own_template(self, teacher: TeacherPlan) -> bool:
        return teacher.aligner is not None or bool(self.student.eyes and teacher.info and not teacher.kind)

    @property
    def _options(self) -> GenerationOptions:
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
        return CausalBatches(pad_id(self.student.tokenizer), None if multiple == "auto" else multiple)

    def require(self, need: str, option: str) -> None:
        """Refuse `option` unless the teacher provides what it needs."""
        if self.has_teacher and need not in self.provides:
            raise ValueError(
                f"{option} needs `{need}` from the teacher, and this one provides only {sorted(self.provides)}. Drop "
                "it, or see in docs/teachers.md which teachers provide that."
            )

    @property
    def positions(self) -> int | None:
        return position_limit(self.student.config, *(t.info.config for t in self.teachers if t.info and not t.aligner))

    @property
    def teachers_length(self) -> int | None:
        """The most tokens in a row that a teacher gets."""
        if not self.rewrites_rows:
            return least(getattr(self.args, "max_length", None), self.positions)
        if self._options.teacher_max_length:
            configs = (each.info.config for each in self.teachers if each.info)
            return least(self._options.teacher_max_length, position_limit(*configs))
        return least(*(each.context for each in self.teachers))

    def encoder(self, training: bool) -> Encoder:
        encoder = self._students_encoder(training)
        encoder.checks = self.teachers_checks()
        return encoder

    def teachers_checks(self) -> list[TeachersCheck]:
        checks: list[TeachersCheck] = [KnownTeacher(self.teacher_ids)] if self.teacher_ids else []
        for each in self.teachers:
            if (prompt := self.teacher_prompt(each)) is not None:
                checks.append(prompt if each.id is None else ForItsRows(prompt, each.id, self.teacher_ids))
        return checks

    def row_aligner(self, teacher: TeacherPlan) -> RowAligner | None:
        prompt = teacher.aligner and self.teacher_prompt(teacher)
        return RowAligner(teacher.aligner, prompt, self.student.tokenizer) if teacher.aligner and prompt else None

    def teacher_prompt(self, teacher: TeacherPlan) -> TeacherPrompt | None:
        """None for a teacher that gets the student's rows as they are."""
        if not (self.prompts_teacher or self._has_own_template(teacher)):
            return None
        options, seq2seq = self._options, self.student.config.is_encoder_decoder
        encoder, length = self._students_encoder(training=False), self.teachers_length
        if self._has_own_template(teacher) and (info := teacher.info):
            own: dict[str, Any] = {
                "tokenizer": info.tokenizer,
                "vocab": info.vocab,
                "student_only": frozenset(),
                "defaults": self._defaults(info),
            }
            encoder = replace(encoder, **own | ({"eyes": info.eyes} if self.student.eyes else {}))
        new_tokens = options.max_new_tokens if self.generates or options.eval_generate else 0
        encoder.budget = Budget(prompt=length) if seq2seq else Budget(length, None, new_tokens)
        # A training row that ends with a question has a loss on its earlier answers, so the teacher must find those.
        encoder.needs_answer = self._students_encoder(training=True).needs_answer
        sampling = replace(encoder, budget=replace(encoder.budget, new_tokens=0 if seq2seq else options.max_new_tokens))
        template, column = options.teacher_prompt_template, None
        if options.use_privileged_context:
            template, column = template or "{prompt}\n\n{privileged_context}", options.privileged_context_column
        return TeacherPrompt(encoder, sampling, options.teacher_system_prompt, template, column, seq2seq)

    def as_teacher_sees(self, teacher: TeacherPlan) -> Callable[[Row], Row]:
        prompt = self.teacher_prompt(teacher)
        return (lambda row: row) if prompt is None else prompt.seen

    def splits_for(self, teacher: TeacherPlan, splits: list[Split]) -> list[Split]:
        """With only that teacher's rows."""
        if teacher.id is None:
            return splits
        return [split.keeping(lambda row: teacher_id(row.columns, self.teacher_ids) == teacher.id) for split in splits]

    def _defaults(self, model: ModelInfo) -> TemplateDefaults:
        given = getattr(self.args, "chat_template_kwargs", None) if self.generation else None
        return TemplateDefaults(model.template_kwargs | (given or {}), self.toolbox.schemas if self.toolbox else {})

    def _students_encoder(self, training: bool) -> Encoder:
        args = self.args
        always_generates = self.generates and (args.lmbda == 1 or args.seq_kd)
        shared: dict[str, Any] = {
            "tokenizer": self.student.tokenizer,
            "columns": args.dataset_columns,
            "needs_answer": training and not always_generates,
            "vocab": self.compatibility.vocab,
            "student_only": self.compatibility.student_only,
        }
        if self.student.config.is_encoder_decoder:
            source, target = (least(n, self.positions) for n in (args.max_prompt_length, args.max_target_length))
            return Seq2SeqEncoder(budget=Budget(prompt=source), max_target_length=target, **shared)
        options = self._options
        new_tokens = options.max_new_tokens if self.generates or (options.eval_generate and not training) else 0
        shared["budget"] = Budget(least(args.max_length, self.positions), options.max_prompt_length, new_tokens)
        shared |= {"defaults": self._defaults(self.student), "text_field": args.dataset_text_field}
        shared |= {"loss_on": getattr(args, "loss_on", "all_turns"), "always_samples": training and always_generates}
        if self.student.eyes is not None:
            return VisionEncoder(eyes=self.student.eyes, reader=args.image_reader(), **shared)
        return CausalEncoder(**shared)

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

    def prepare(self, dataset: Rows, split: str) -> Rows:
        if dataset is None:
            return None
        if isinstance(dataset, dict):
            return {name: self.prepare(part, name) for name, part in dataset.items()}
        if (self.rewrites_rows or self.student.eyes) and self.formatting_func is not None:
            raise ValueError(
                "Images, and a teacher's own prompt or template, need a row's turns, which `formatting_func` hides. "
                "Drop it."
            )
        encoder = self.encoder(training=split == "train")
        return prepare_dataset(dataset, encoder, split, self.args.dataset_num_proc, self.formatting_func)
