"""Makes a run's `Plan` from its options, configs and tokenizers."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from ..data.formats import read_example
from ..data.prepare import Rows, undecoded
from ..distributed import main_first, note
from ..evaluation.metrics import resolve_metrics
from ..losses.features import layer_pairs
from ..models.shrink import depths
from ..teachers.compatibility import ModelInfo, check_all, describe
from ..teachers.identity import are_one_model
from ..teachers.loading import loading_kwargs
from ..types import COMPLETIONS, LOGITS, STATES
from .alignment import align
from .option_checks import refuse_unless_default
from .options import TokenArguments, checked_columns
from .plan import Plan
from .refusals import refuse_unsupported
from .rollout_refusals import refuse_by_mode, refuse_rollouts
from .rollouts import plan_rollouts
from .teacher_plan import ModelSource, TeacherPlan, TeacherSource, listed_teachers, look_up
from .teacher_refusals import refuse_by_options, refuse_by_servers
from .templates import apply_tokenizer_options, settle_chat_template
from .vision import any_images, ready_student_for_images, ready_teachers_for_images
from .vision_options import VisionOptions

_LOOKED_AT = 100  # Rows.


def make_plan(
    args: TokenArguments,
    model: ModelSource | None,
    teacher: TeacherSource | None = None,
    processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
    seq2seq: bool = False,
    quiet: bool = False,
    needs_teacher: bool = True,
    data: Sequence[Rows] = (),
) -> Plan:
    """Raises on every rank, or on none. `data` are the training and evaluation sets, if we are to encode them."""
    plan = main_first(lambda: _plan(args, model, teacher, processing_class, seq2seq, needs_teacher, data))
    for message in () if quiet else plan.compatibility.notes:
        note(message)
    return plan


def _plan(
    args: TokenArguments,
    model: ModelSource | None,
    teacher: TeacherSource | None,
    processing_class: PreTrainedTokenizerBase | ProcessorMixin | None,
    seq2seq: bool,
    needs_teacher: bool,
    data: Sequence[Rows],
) -> Plan:
    if model is None:
        raise ValueError("There is no student. Pass `model`, or set `model_name_or_path` in the recipe.")
    model, teachers = str(model) if isinstance(model, Path) else model, listed_teachers(args, teacher)
    if needs_teacher or teachers:
        refuse_by_options(args, teachers, seq2seq)
        refuse_unsupported(args, bool(teachers), seq2seq)
        args.refuse_to_learn_nothing()
        refuse_by_mode(args)
        refuse_rollouts(args, bool(teachers), seq2seq)
    student_kwargs = loading_kwargs(args.model_init_kwargs, args.trust_remote_code)
    student = describe(model, student_kwargs, getattr(processing_class, "tokenizer", processing_class))
    if student.tokenizer is None:
        raise ValueError(f"Found no tokenizer for the student {student.name!r}. Pass one as `processing_class`.")
    if student.config.is_encoder_decoder != seq2seq:
        other = "GKDTrainer (`gkd-plus gkd`)" if seq2seq else "Seq2SeqGKDTrainer (`gkd-plus seq2seq`)"
        raise ValueError(f"The student is a {student.config.model_type} model. Train it with {other}.")
    if student.takes_images and not seq2seq and any_images(data, args.dataset_columns):
        ready_student_for_images(args, student, processing_class, student_kwargs)
    elif data:
        refuse_unless_default(args, "images, and a student that takes them", *VisionOptions.__annotations__)
    processing_class = student.eyes.processor if student.eyes else processing_class or student.tokenizer
    if not seq2seq:
        apply_tokenizer_options(student, args)

    for each in teachers:
        look_up(each, args, student, student_kwargs)
    if student.eyes is not None:
        ready_teachers_for_images(args, student, teachers)
    others = [each for each in teachers if each.info and not each.kind]
    aligned = others if getattr(args, "align_tokenizers", False) else []
    compatibility = check_all(student, [] if aligned else [each.info for each in others if each.info])
    has_turns = _has_turns(data, args)
    if not seq2seq and (has_turns or teachers):
        settle_chat_template(student, compatibility)
    if student.eyes is not None:  # It is the processor that is saved.
        student.eyes.processor.chat_template = student.tokenizer.chat_template
    for each in aligned:
        align(each, student, compatibility)
    plan = Plan(args, student, student_kwargs, teachers, compatibility, processing_class, isinstance(model, str))
    plan.metrics = resolve_metrics(getattr(args, "eval_metrics", None))
    plan.has_turns, plan.own_stop_ids = has_turns, _bases_stop_ids(student)
    plan.uses_cache = getattr(student.config, "use_cache", True)
    _check_teachers(plan)
    plan_rollouts(plan)
    return plan


def _bases_stop_ids(student: ModelInfo) -> list[int]:
    """An adapter's folder has its own, which a plain load does not read."""
    base = describe(student.homes[1][0], student.homes[1][1], student.tokenizer) if student.homes[1:] else student
    return base.own_stop_ids


def _has_turns(data: Sequence[Rows], args: TokenArguments) -> bool:
    """Unless the first training rows are all seen to have none."""
    rows = list(islice(undecoded(data[0]), _LOOKED_AT)) if data and data[0] is not None else []
    columns, text_field = checked_columns(args.dataset_columns), getattr(args, "dataset_text_field", "text")
    with suppress(ValueError):
        found = (read_example(row, columns, text_field) for row in rows)
        return not rows or any(each is not None and each.messages is not None for each in found)
    return True


def _check_teachers(plan: Plan) -> None:
    args, notes = plan.args, plan.compatibility.notes
    refuse_by_servers(args, plan.teachers, plan.teachers_length)
    if args.distill_weight:
        plan.require(LOGITS, "`distill_weight`")
    if plan.generation is not None and plan.generation.seq_kd:
        plan.require(COMPLETIONS, "`seq_kd`")
    if args.ce_weight and plan.generates and plan.options.lmbda == 1:
        notes.append(
            "`ce_weight` has no effect in training while `lmbda` is 1: the student's own samples never get it."
        )
    if args.hidden_weight:
        plan.require(STATES, "`hidden_weight`")
    for teacher in plan.teachers:
        if args.hidden_weight and teacher.info is not None:
            for stack, depth in depths(plan.student.config).items():
                layer_pairs(depth, depths(teacher.info.config)[stack], plan.layer_maps[stack])
        if teacher.server is not None and not teacher.server.is_exact and args.teachers_k and args.loss_top_k is None:
            notes.append(f"The teacher is at {teacher.server}. Set `loss_top_k`, or serve it for an exact loss.")
    if (
        plan.teachers
        and not (plan.prompts_teacher or args.ce_weight or getattr(args, "reward_funcs", None))
        and all(_is_student(plan, t) for t in plan.teachers)
    ):
        notes.append(
            "Warning: the teacher is the student, and sees the same input, so the student can learn nothing. Name "
            "another teacher, or give this one a `teacher_system_prompt` or `use_privileged_context`."
        )


def _is_student(plan: Plan, teacher: TeacherPlan) -> bool:
    if teacher.kind:
        return True
    if not (plan.student_is_named and isinstance(teacher.source, str) and teacher.info and teacher.is_loaded_here):
        return False
    return are_one_model(plan.student, plan.student_kwargs, teacher.info, teacher.kwargs)
