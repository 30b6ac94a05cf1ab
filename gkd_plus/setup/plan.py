"""Everything about a run that is decided, and can be refused, before any weights load."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias, cast

from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from ..data.batches import CausalBatches, Seq2SeqBatches
from ..data.causal_encoding import CausalEncoder
from ..data.chat import PLAIN_TEMPLATE, Chat
from ..data.collator import pad_id
from ..data.dialect import dialect_of
from ..data.encoding import Encoder
from ..data.formats import Example, read_example
from ..data.lengths import Budget, position_limit
from ..data.messages import RowError
from ..data.prepare import Rows, prepare_dataset
from ..data.seq2seq_encoding import Seq2SeqEncoder
from ..distributed import main_first, note
from ..evaluation.metrics import Metric, resolve_metrics
from ..losses.features import LayerMap, layer_pairs
from ..models.shrink import depths
from ..teachers import cache_format
from ..teachers.cached import CachedTeacher, open_manifest
from ..teachers.compatibility import Compatibility, ModelInfo, check_pair, describe
from ..teachers.loading import inherited_attention, loading_kwargs, should_shard
from ..teachers.local import LocalTeacher
from ..types import COMPLETIONS, LOGITS, Row, Teacher
from .launch import student_is_sharded
from .options import GenerationOptions, TokenArguments, checked_columns
from .refusals import refuse_to_overwrite_teacher, refuse_unsupported

ModelSource: TypeAlias = str | Path | PreTrainedModel  # A name, a folder or a loaded model.


@dataclass
class Plan:
    args: TokenArguments
    student: ModelInfo
    student_kwargs: dict[str, Any]
    teacher_source: str | PreTrainedModel | Teacher | None
    teacher: ModelInfo | None  # None also for a `Teacher` of the user's own, which has no config.
    teacher_kwargs: dict[str, Any]
    shard_teacher: bool
    compatibility: Compatibility
    processing_class: PreTrainedTokenizerBase | ProcessorMixin
    student_is_named: bool  # We load it, so nobody can have changed it since.
    formatting_func: Callable[[dict], str] | None = None
    metrics: list[Metric] = field(default_factory=list)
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
        return self.teacher is not None or self.teacher_source is not None

    @property
    def teacher_name(self) -> str | None:
        if isinstance(self.teacher_source, str):
            return self.teacher_source
        if self.teacher is not None:
            return self.teacher.name or f"a {self.teacher.config.model_type} model"
        return None if self.teacher_source is None else type(self.teacher_source).__name__

    @property
    def scores_any_row(self) -> bool:
        return self.has_teacher and not self.args.teacher_cache_dir

    @property
    def generates(self) -> bool:
        return (
            self.has_teacher and self.generation is not None and (self.generation.lmbda > 0 or self.generation.seq_kd)
        )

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
        provides = CachedTeacher.provides if self.args.teacher_cache_dir else LocalTeacher.provides
        if isinstance(self.teacher_source, Teacher):
            provides = self.teacher_source.provides
        if self.has_teacher and need not in provides:
            raise ValueError(
                f"{option} needs `{need}` from the teacher, and this one provides only {sorted(provides)}. Drop it, or "
                "give a model as the teacher and no `teacher_cache_dir`."
            )

    @property
    def positions(self) -> int | None:
        return position_limit(self.student.config, self.teacher and self.teacher.config)

    def encoder(self, training: bool) -> Encoder:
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
            source, target = (_least(n, self.positions) for n in (args.max_prompt_length, args.max_target_length))
            return Seq2SeqEncoder(budget=Budget(prompt=source), max_target_length=target, **shared)
        new_tokens = args.max_new_tokens if self.generates or (args.eval_generate and not training) else 0
        budget = Budget(_least(args.max_length, self.positions), args.max_prompt_length, new_tokens)
        return CausalEncoder(
            budget=budget,
            text_field=args.dataset_text_field,
            loss_on=args.loss_on,
            always_samples=training and always_generates,
            **shared,
        )

    def _example_of(self, row: Row) -> Example | None:
        with suppress(ValueError):  # A custom collator's row may have no cells that we can read.
            if self.formatting_func is None:
                return read_example(row.columns, checked_columns(self.args.dataset_columns))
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
        encoder = self.encoder(training=split == "train")
        return prepare_dataset(dataset, encoder, split, self.args.dataset_num_proc, self.formatting_func)


def _least(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)


def make_plan(
    args: TokenArguments,
    model: ModelSource | None,
    teacher: ModelSource | Teacher | None = None,
    processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
    seq2seq: bool = False,
    quiet: bool = False,
    needs_teacher: bool = True,
) -> Plan:
    """Raises on every rank, or on none."""
    plan = main_first(lambda: _plan(args, model, teacher, processing_class, seq2seq, needs_teacher))
    for message in () if quiet else plan.compatibility.notes:
        note(message)
    return plan


def _plan(
    args: TokenArguments,
    model: ModelSource | None,
    teacher: ModelSource | Teacher | None,
    processing_class: PreTrainedTokenizerBase | ProcessorMixin | None,
    seq2seq: bool,
    needs_teacher: bool,
) -> Plan:
    if model is None:
        raise ValueError("There is no student. Pass `model`, or set `model_name_or_path` in the recipe.")
    teacher = args.teacher_model_name_or_path if teacher is None else teacher
    model, teacher = (str(x) if isinstance(x, Path) else x for x in (model, teacher))
    if needs_teacher or teacher is not None or args.teacher_cache_dir:
        refuse_unsupported(args, teacher, seq2seq)
    student_kwargs = loading_kwargs(args.model_init_kwargs, args.trust_remote_code)
    teacher_kwargs = loading_kwargs(args.teacher_model_init_kwargs, args.trust_remote_code)
    student = describe(model, student_kwargs, getattr(processing_class, "tokenizer", processing_class))
    if student.tokenizer is None:
        raise ValueError(f"Found no tokenizer for the student {student.name!r}. Pass one as `processing_class`.")
    if student.config.is_encoder_decoder != seq2seq:
        other = "GKDTrainer (`gkd-plus gkd`)" if seq2seq else "Seq2SeqGKDTrainer (`gkd-plus seq2seq`)"
        raise ValueError(f"The student is a {student.config.model_type} model. Train it with {other}.")
    processing_class = student.tokenizer if processing_class is None else processing_class
    if not seq2seq:
        _apply_tokenizer_options(student, args)

    info, shard = None, False
    if args.teacher_cache_dir:
        open_manifest(Path(args.teacher_cache_dir), teacher if isinstance(teacher, str) else None, teacher_kwargs)
        info = describe(
            str(Path(args.teacher_cache_dir, cache_format.DESCRIPTION)), {"trust_remote_code": args.trust_remote_code}
        )
    elif teacher is not None and not isinstance(teacher, Teacher):
        info = describe(teacher, teacher_kwargs)
        if isinstance(teacher, str):
            teacher_kwargs |= inherited_attention(info, teacher_kwargs, student_kwargs)
        shard = should_shard(teacher, info, teacher_kwargs, args, student_is_sharded(args))
    if info is not None and not args.teacher_cache_dir:
        refuse_to_overwrite_teacher(args.output_dir, info.name, info.config.name_or_path)
    elif isinstance(teacher, str):
        refuse_to_overwrite_teacher(args.output_dir, teacher)
    compatibility = check_pair(student, info)
    if not seq2seq:
        _settle_chat_template(student, compatibility)
    plan = Plan(
        args,
        student,
        student_kwargs,
        teacher,
        info,
        teacher_kwargs,
        shard,
        compatibility,
        processing_class,
        isinstance(model, str),
    )
    plan.metrics = resolve_metrics(getattr(args, "eval_metrics", None))
    plan.uses_cache = getattr(student.config, "use_cache", True)
    if args.distill_weight:
        plan.require(LOGITS, "`distill_weight`")
    if plan.generation is not None and plan.generation.seq_kd:
        plan.require(COMPLETIONS, "`seq_kd`")
    if args.hidden_weight and info is not None:
        for stack, depth in depths(student.config).items():
            layer_pairs(depth, depths(info.config)[stack], plan.layer_maps[stack])
    return plan


def _apply_tokenizer_options(student: ModelInfo, args: TokenArguments) -> None:
    """What TRL's SFTTrainer does to the tokenizer once it has loaded the model. The data need it sooner."""
    if args.eos_token and args.eos_token in student.tokenizer.get_vocab():
        student.tokenizer.eos_token = args.eos_token
    if (path := args.chat_template_path) is None:
        return
    if path.endswith((".jinja", ".j2")):
        student.tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
        return
    # TRL resizes the model for the tokens that it adds itself, so these go into a copy.
    source, student.tokenizer = AutoTokenizer.from_pretrained(path), copy.deepcopy(student.tokenizer)
    student.tokenizer.add_tokens(list(source.added_tokens_decoder.values()))
    student.tokenizer.chat_template, student.tokenizer.eos_token = source.chat_template, source.eos_token
    student.config = copy.deepcopy(student.config)
    student.config.get_text_config().vocab_size = math.ceil(len(student.tokenizer) / 64) * 64


def _settle_chat_template(student: ModelInfo, compatibility: Compatibility) -> None:
    tokenizer = student.tokenizer
    if not tokenizer.chat_template:
        tokenizer.chat_template = PLAIN_TEMPLATE
        compatibility.notes.append("Neither model has a chat template. Conversations get a plain User/Assistant one.")
    elif closers := dialect_of(tokenizer).closers:  # The template ends an answer with the next turn's opening token.
        ids = [tokenizer.encode(closer, add_special_tokens=False) for _, closer in closers]
        compatibility.stop_ids = list(dict.fromkeys([*compatibility.stop_ids, *(x[0] for x in ids if len(x) == 1)]))
    elif (end := _end_of_turn(tokenizer)) is not None and end not in student.own_stop_ids:
        if end not in compatibility.stop_ids:
            compatibility.stop_ids.append(end)
        compatibility.new_end_of_turn = True
        compatibility.notes.append(
            f"Turns end with {tokenizer.decode([end])!r}, which is not one of the student's own stop tokens. A base "
            "model may never learn to write it, unless you use forward KL (`beta: 0`) and train its head (with LoRA, "
            "`lora_modules_to_save: [lm_head]`)."
        )


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The last token after an answer that is not white space, if it is one that the tokenizer has added."""
    with suppress(RowError):
        chat = Chat(
            tokenizer, [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}], {}
        )
        ids = tokenizer.encode(chat.text.rpartition("Answer")[2].rstrip(), add_special_tokens=False)
        if "Answer" in chat.text and ids and ids[-1] in tokenizer.added_tokens_decoder:
            return ids[-1]
    return None
