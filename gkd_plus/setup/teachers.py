"""Builds the teacher that a `Plan` describes."""

from collections.abc import Callable
from functools import partial

from accelerate import Accelerator
from peft import LoraConfig, PeftModel
from torch import nn
from transformers import PreTrainedModel

from .._compat import keep_quantized_layout
from ..distributed import gathered, is_sharded, main_first, note, world_size
from ..generation.fixed_decoder import FixedShapeDecoder
from ..layouts.padding_free import is_padding_free
from ..models.replica import frozen_copy
from ..runs.record import loaded_teacher_settings, named_teacher_settings
from ..servers.scoring import LogProbs
from ..teachers import cache_format
from ..teachers.absent import NoTeacher
from ..teachers.ahead import AheadTeacher
from ..teachers.aligned import AlignedTeacher
from ..teachers.averaged import AveragedTeacher
from ..teachers.cached import CachedTeacher
from ..teachers.identity import is_checkpoint, teacher_fingerprint
from ..teachers.loading import load_teacher
from ..teachers.local import Borrowed, LocalTeacher
from ..teachers.lone_head import read_head
from ..teachers.narrowed import NarrowedTeacher
from ..teachers.prompted import PromptedTeacher
from ..teachers.routed import RoutedTeacher
from ..teachers.served import ExactTeacher, TopKTeacher
from ..teachers.sharding import shard_model
from ..types import Teacher
from .encoders import row_aligner, teacher_prompt
from .launch import student_is_sharded
from .layouts import choose_layout
from .plan import Plan
from .speed import quicken_teacher
from .teacher_plan import TeacherPlan


def combined(plan: Plan, teachers: list[Teacher], tokens_at_once: Callable[[], int]) -> Teacher:
    """One for each of the plan's, behind any routing, and any prompt or tokenizer of their own."""
    if not teachers:
        return NoTeacher()
    wrapped = [
        _with_own_rows(plan, planned, each, tokens_at_once)
        for planned, each in zip(plan.teachers, teachers, strict=True)
    ]
    if plan.teacher_ids:
        return RoutedTeacher(dict(zip(plan.teacher_ids, wrapped, strict=True)), plan.args.device)
    return wrapped[0]


def _with_own_rows(plan: Plan, planned: TeacherPlan, teacher: Teacher, tokens_at_once: Callable[[], int]) -> Teacher:
    args = plan.args
    if args.teacher_tokens_at_once and isinstance(teacher, LocalTeacher) and _gains_by_scoring_ahead(plan, teacher):
        teacher = AheadTeacher(teacher, tokens_at_once)
    if args.distillation_mode in ("topk_logits", "sampled_token"):
        teacher = NarrowedTeacher(teacher, args.teachers_k, args.loss_add_tail, plan.compatibility.vocab)
    if (rows := row_aligner(plan, planned)) is not None:
        return AlignedTeacher(teacher, rows, args.device, tuple(planned.eyes.unwritable) if planned.eyes else ())
    prompt = teacher_prompt(plan, planned)
    return teacher if prompt is None else PromptedTeacher(teacher, prompt)


def _gains_by_scoring_ahead(plan: Plan, teacher: LocalTeacher) -> bool:
    """With padding, a larger batch would waste more work than it saves in launches and in fetching the weights."""
    if teacher.borrowed or not is_padding_free(teacher.layout):
        return False
    fetches = plan.args.teacher_offload or is_sharded(teacher.model)
    return fetches or plan.args.device.type == "cuda" or plan.args.micro_batch_tokens is not None


def build_teacher(plan: Plan, teacher: TeacherPlan, student: PreTrainedModel, accelerator: Accelerator) -> Teacher:
    if isinstance(teacher.source, Teacher):
        return teacher.source
    if teacher.cache:
        return CachedTeacher(teacher.cache, accelerator.device)
    if teacher.kind:
        return _student_as_teacher(plan, teacher, student, accelerator)
    if teacher.server is None and _is_students_base(plan, teacher, student):
        note("The teacher is the student's base model, so it runs as the student with the adapter off.")
        return _local(plan, teacher, Borrowed(student, as_base=True), accelerator)
    return separate_teacher(plan, teacher, accelerator)


def separate_teacher(plan: Plan, teacher: TeacherPlan, accelerator: Accelerator) -> Teacher:
    """One that needs no student: on a server, or loaded here."""
    info, device = teacher.info, accelerator.device
    assert info is not None
    if teacher.server is None:
        model = load_teacher(
            teacher.source, info, teacher.kwargs, teacher.shard, plan.args.teacher_offload, accelerator
        )
        keep_quantized_layout(model)
        return _local(plan, teacher, model, accelerator)
    if isinstance(scorer := teacher.server.scorer, LogProbs):
        return TopKTeacher(scorer, device, plan.args.loss_add_tail)
    return ExactTeacher(
        scorer, main_first(partial(read_head, info.name, teacher.kwargs, info.config, scorer.dtype, device))
    )


def _local(plan: Plan, teacher: TeacherPlan, model: PreTrainedModel, accelerator: Accelerator) -> LocalTeacher:
    network = model.student if isinstance(model, Borrowed) else model
    if network is model:
        quicken_teacher(plan.args, model)
    layout = choose_layout(plan, network, "teacher", eyes=teacher.eyes)
    decoder = FixedShapeDecoder("teacher", accelerator.device, plan.options.fixed_shape_decoding)
    return LocalTeacher(model, layout, accelerator.autocast, teacher.eyes, decoder)


def _student_as_teacher(
    plan: Plan, teacher: TeacherPlan, student: PreTrainedModel, accelerator: Accelerator
) -> Teacher:
    # Over a rollout's several updates the teacher must stay as it was, so even the live weights need a copy then.
    is_reused = plan.generation is not None and plan.generation.num_iterations > 1
    if (teacher.kind == "live" and not is_reused) or (teacher.kind == "base" and _leaves_its_base_alone(student)):
        return _local(plan, teacher, Borrowed(student, as_base=teacher.kind == "base"), accelerator)

    def copy_student() -> LocalTeacher:
        model = frozen_copy(student)
        return _local(
            plan, teacher, shard_model(model, False, accelerator.device) if teacher.shard else model, accelerator
        )

    rate = {"base": 0.0, "live": 1.0, "ema": plan.args.teacher_update_rate}[teacher.kind or "base"]
    return AveragedTeacher(student, copy_student, rate, plan.args.teacher_sync_steps if teacher.kind == "ema" else 1)


def _leaves_its_base_alone(student: PreTrainedModel) -> bool:
    """PiSSA and its kin rewrite the base weights, and trained biases stay on when the adapter is off."""
    configs = student.peft_config.values() if isinstance(student, PeftModel) else ()
    return bool(configs) and all(
        isinstance(c, LoraConfig)
        and c.bias == "none"
        and c.init_lora_weights in (True, False, "gaussian")
        and not c.layer_replication
        for c in configs
    )


def _is_students_base(plan: Plan, teacher: TeacherPlan, student: PreTrainedModel) -> bool:
    source, untouched = teacher.source, _leaves_its_base_alone(student)
    if not isinstance(source, str):
        same = any(source is module for module in student.modules())
        if same and not untouched:
            raise ValueError(
                "The teacher is the very model that is being trained. Load a second copy as the teacher, or set "
                "`teacher_model_kind`."
            )
        return same
    if not untouched or teacher.info is None:
        return False
    base, kwargs = student.get_base_model(), teacher.kwargs
    # Only if we have loaded both from one place, in one way, are their quantized weights known to be equal.
    loaded_alike = plan.student_is_named and all(
        kwargs.get(key) == plan.student_kwargs.get(key) for key in ("revision", "subfolder", "quantization_config")
    )
    could_be = (
        source == base.config.name_or_path
        and not any(
            p.requires_grad for n, p in base.named_parameters() if "lora_" not in n and "modules_to_save" not in n
        )
        and getattr(base, "is_quantized", False) == ("quantization_config" in kwargs)
        and kwargs.get("dtype", "auto") in ("auto", base.dtype)
        and not plan.args.teacher_offload
        and teacher.shard == (world_size() > 1 and (student_is_sharded(plan.args) or is_sharded(student)))
    )
    # Under FSDP, only the first rank may hold the weights yet.
    return could_be and gathered([is_checkpoint(base, source, kwargs, teacher.info.config, loaded_alike)])[0]


def teacher_settings(plan: Plan) -> dict[str, str]:
    """What a resumed run compares with its checkpoint's."""
    settings: dict[str, str] = {}
    for teacher in plan.teachers:
        own = {}
        if teacher.cache:
            own = named_teacher_settings(cache_format.read_manifest(teacher.cache)["teacher"])
        elif isinstance(teacher.source, str):
            own = named_teacher_settings(fingerprint_of(teacher))
        elif isinstance(teacher.source, nn.Module):
            own = loaded_teacher_settings(teacher.source)
        settings |= {name if teacher.id is None else f"{name} (`{teacher.id}`)": value for name, value in own.items()}
    return settings


def fingerprint_of(teacher: TeacherPlan) -> dict[str, str]:
    """Of a teacher that is given by name."""
    return teacher_fingerprint(str(teacher.source), teacher.kwargs)
