"""How a run's rows become tokens: for the student, and for each teacher that has rows of its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..alignment.rows import RowAligner
from ..data.causal_encoding import CausalEncoder
from ..data.encoding import Encoder, TeachersCheck
from ..data.episodes import TemplateDefaults
from ..data.held_out import prompt_key, shared_prompts
from ..data.lengths import Budget, least
from ..data.prepare import Rows, named_splits, prepare_dataset
from ..data.seq2seq_encoding import Seq2SeqEncoder
from ..data.sft_encoding import SftEncoder
from ..data.teacher_prompt import TeacherPrompt
from ..data.vision_encoding import NoImages, VisionEncoder
from ..distributed import note, rank
from ..teachers.compatibility import ModelInfo
from ..teachers.routed import ForItsRows, KnownTeacher
from ..types import Row
from .options import checked_columns
from .plan import Plan
from .teacher_plan import TeacherPlan


def encoder_of(plan: Plan, training: bool) -> Encoder:
    encoder = _students_encoder(plan, training)
    encoder.checks = teachers_checks(plan)
    if plan.student.takes_images and plan.student.eyes is None:
        encoder.checks = [NoImages(checked_columns(plan.args.dataset_columns)), *encoder.checks]
    return encoder


def teachers_checks(plan: Plan) -> list[TeachersCheck]:
    checks: list[TeachersCheck] = [KnownTeacher(plan.teacher_ids)] if plan.teacher_ids else []
    for each in plan.teachers:
        if (prompt := teacher_prompt(plan, each)) is not None:
            checks.append(prompt if each.id is None else ForItsRows(prompt, each.id, plan.teacher_ids))
    return checks


def row_aligner(plan: Plan, teacher: TeacherPlan) -> RowAligner | None:
    prompt = teacher.aligner and teacher_prompt(plan, teacher)
    if not (teacher.aligner and prompt):
        return None
    return RowAligner(teacher.aligner, prompt, plan.student.tokenizer, _defaults(plan, plan.student))


def teacher_prompt(plan: Plan, teacher: TeacherPlan) -> TeacherPrompt | None:
    """None for a teacher that gets the student's rows as they are."""
    if not (plan.prompts_teacher or plan.has_own_template(teacher)):
        return None
    options, seq2seq = plan.options, plan.student.config.is_encoder_decoder
    encoder, length = _students_encoder(plan, training=False), plan.teachers_length
    if plan.has_own_template(teacher) and (info := teacher.info):
        own: dict[str, Any] = {
            "tokenizer": info.tokenizer,
            "vocab": info.vocab,
            "student_only": frozenset(),
            "defaults": _defaults(plan, info),
        }
        own |= {"eyes": info.eyes} if plan.student.eyes else {}
        encoder = replace(encoder, **own)
    new_tokens = options.max_new_tokens if plan.generates or options.eval_generate else 0
    if isinstance(encoder, Seq2SeqEncoder):
        encoder.positions = None
    encoder.budget = Budget(prompt=length) if seq2seq else Budget(length, None, new_tokens)
    # A training row that ends with a question has a loss on its earlier answers, so the teacher must find those.
    encoder.needs_answer = _students_encoder(plan, training=True).needs_answer
    sampling = replace(encoder, budget=replace(encoder.budget, new_tokens=0 if seq2seq else options.max_new_tokens))
    template, column = options.teacher_prompt_template, None
    if options.use_privileged_context:
        template, column = template or "{prompt}\n\n{privileged_context}", options.privileged_context_column
    students, must_fit = _students_encoder(plan, training=False).budget, not (seq2seq or teacher.aligner)
    prompts = options.teacher_system_prompt, template, column
    return TeacherPrompt(encoder, sampling, *prompts, students, must_fit, may_cut=bool(options.teacher_max_length))


def as_teacher_sees(plan: Plan, teacher: TeacherPlan) -> Callable[[Row], Row]:
    prompt = teacher_prompt(plan, teacher)
    return (lambda row: row) if prompt is None else prompt.seen


def _defaults(plan: Plan, model: ModelInfo) -> TemplateDefaults:
    given = getattr(plan.args, "chat_template_kwargs", None) if plan.generation else None
    return TemplateDefaults(model.template_kwargs | (given or {}), plan.toolbox.schemas if plan.toolbox else {})


def _students_encoder(plan: Plan, training: bool) -> Encoder:
    args = plan.args
    always_generates = plan.generates and (args.lmbda == 1 or args.seq_kd)
    shared: dict[str, Any] = {
        "tokenizer": plan.student.tokenizer,
        "columns": args.dataset_columns,
        "needs_answer": training and not always_generates,
        "always_samples": training and always_generates,
        "vocab": plan.compatibility.vocab,
        "student_only": plan.compatibility.student_only,
        "is_strict": not args.has_first_rules,
    }
    if plan.student.config.is_encoder_decoder:
        lengths = args.max_prompt_length, args.max_target_length
        source, target = (least(n, plan.positions) if n or args.has_first_rules else None for n in lengths)
        return Seq2SeqEncoder(
            budget=Budget(prompt=source), max_target_length=target, positions=plan.positions, **shared
        )
    options = plan.options
    new_tokens = options.max_new_tokens if plan.generates or (options.eval_generate and not training) else 0
    cuts = args.max_length is not None or args.has_first_rules
    shared["budget"] = Budget(least(args.max_length, plan.positions), options.max_prompt_length, new_tokens, cuts)
    shared |= {"defaults": _defaults(plan, plan.student), "text_field": args.dataset_text_field}
    shared |= {"loss_on": getattr(args, "loss_on", "all_turns")}
    if plan.student.eyes is not None:
        return VisionEncoder(eyes=plan.student.eyes, reader=args.image_reader(), **shared)
    return CausalEncoder(**shared) if plan.generation is not None else _sft_encoder(plan, shared)


def _sft_encoder(plan: Plan, shared: dict[str, Any]) -> SftEncoder:
    args = plan.args
    splits_rows = args.packing and args.packing_strategy != "bfd"
    limit = None if splits_rows or args.has_first_rules else plan.positions
    cut_at = least(args.max_length, limit) if args.max_length and not splits_rows else None
    shared["budget"] = Budget(limit, cuts=False)
    return SftEncoder(
        **shared, completion_only=args.completion_only_loss, assistant_only=args.assistant_only_loss, cut_at=cut_at
    )


def prepared_rows(plan: Plan, dataset: Rows, split: str) -> Rows:
    if dataset is None:
        return None
    if isinstance(dataset, dict):
        return {name: prepared_rows(plan, part, name) for name, part in dataset.items()}
    if (plan.rewrites_rows or plan.student.eyes) and plan.formatting_func is not None:
        raise ValueError(
            "Images, and a teacher's own prompt or template, need a row's turns, which `formatting_func` hides. "
            "Drop it."
        )
    encoder = encoder_of(plan, training=split == "train")
    return prepare_dataset(dataset, encoder, split, plan.args.dataset_num_proc, plan.formatting_func)


def note_shared_prompts(plan: Plan, train: Rows, held_out: Rows) -> None:
    """A caller who passes the same rows for both may mean it."""
    columns, text_field = checked_columns(plan.args.dataset_columns), getattr(plan.args, "dataset_text_field", "text")
    key = partial(prompt_key, columns=columns, text_field=text_field)
    for name, rows in named_splits(None, held_out) if rank() == 0 else ():
        if count := shared_prompts(train, rows, key):
            note(f"{count:,} rows of the {name} set have a training prompt, so their scores are not of unseen rows.")
