"""Makes a run's `Plan` from its options, configs and tokenizers."""

from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from ..config.options import TokenArguments, checked_columns
from ..config.plan import Plan
from ..config.specs import RolloutSpec, StepSpec, TermSpec
from ..config.teacher_entries import ModelSource, TeacherEntry
from ..core.distributed import main_first, note
from ..core.launch import refuse_data_parallel
from ..data.prepare import Rows, has_turns
from ..generation.toolbox import learn_to_parse, template_for_tools, toolbox_of
from ..metrics.functions import resolve_metrics, resolve_rewards
from ..models.loading.compatibility import check_all, describe
from ..models.loading.identity import are_one_model
from ..models.loading.kinds import embedder_type, job_for, refuse_unless_causal
from ..models.loading.languages import apply_languages
from ..models.loading.templates import apply_tokenizer_options
from ..models.loading.weights import loading_kwargs, skeleton
from ..quantization.grids import grid_of
from ..quantization.training import refuse_unless_roundable
from ..rollouts.custom import CustomRollout
from ..rollouts.reused import ReusedSpec
from ..rollouts.rewarded import RewardedSpec
from ..rollouts.sampled import SampledSpec
from ..teachers.local_spec import Local
from ..teachers.spec import Source, TeacherSpec
from ..terms.custom import CustomTerm
from ..terms.divergence import DivergenceSpec
from ..terms.hidden import HiddenSpec
from ..terms.sampled_tokens import SampledTokensSpec
from ..vision.processors import any_images, ready_student_for_images
from .fast_paths import teachers_in_the_job
from .refusals import WholeRun
from .sequence_parallel import SequenceParallel
from .teachers import plan_teachers
from .unused_options import OF_A_CONFIG, OF_A_PLAN, WITHOUT_A_TEACHER, unused_options

TERMS: list[type[TermSpec]] = [DivergenceSpec, HiddenSpec, SampledTokensSpec, CustomTerm]
ROLLOUTS: list[type[RolloutSpec]] = [SampledSpec, CustomRollout, RewardedSpec, ReusedSpec]  # From the inside out.


def make_plan(
    args: TokenArguments,
    model: ModelSource | None,
    entries: Sequence[TeacherEntry],
    processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
    seq2seq: bool = False,
    data: Sequence[Rows] = (),
    quiet: bool = False,
    trains: bool = True,
) -> Plan:
    """Raises on every rank, or on none. `data` are the training and evaluation sets, if we are to encode them."""

    def planned() -> Plan:
        plan = _plan_student(args, str(model) if isinstance(model, Path) else model, processing_class, seq2seq, data)
        plan.listed = list(entries)
        if trains and (entries or plan.generation is not None):  # Otherwise TRL's own step may train.
            refuse_data_parallel(args)
            WholeRun().check(plan)
        plan_teachers(plan)
        for role, info, _ in teachers_in_the_job(plan):
            refuse_unless_causal(info.config, role)
        _plan_own_code(plan)
        for spec in plan.teacher.walk():
            spec.check(plan)
        if trains:
            _plan_step(plan)
        return plan

    plan = main_first(planned)
    for message in () if quiet else plan.compatibility.notes:
        note(message)
    return plan


def _plan_student(
    args: TokenArguments,
    model: ModelSource | None,
    given: PreTrainedTokenizerBase | ProcessorMixin | None,
    seq2seq: bool,
    data: Sequence[Rows],
) -> Plan:
    if model is None:
        raise ValueError("There is no student. Pass `model`, or set `model_name_or_path` in the recipe.")
    kwargs = loading_kwargs(args.model_init_kwargs, args.trust_remote_code)
    student = describe(model, kwargs, getattr(given, "tokenizer", given))
    if student.tokenizer is None:
        raise ValueError(f"Found no tokenizer for the student {student.name!r}. Pass one as `processing_class`.")
    job = job_for(student.config, False, None)
    if isinstance(model, str) and (job == "classifier" or (job == "embedding" and embedder_type(model, kwargs))):
        raise ValueError(f"The student is no language model. Train it with `gkd-plus {job}`.")
    if student.config.is_encoder_decoder != seq2seq:
        other = "GKDTrainer (`gkd-plus gkd`)" if seq2seq else "Seq2SeqGKDTrainer (`gkd-plus seq2seq`)"
        raise ValueError(f"The student is a {student.config.model_type} model. Train it with {other}.")
    refuse_unless_causal(student.config, "student")
    if student.takes_images and not seq2seq and any_images(data, args.dataset_columns):
        ready_student_for_images(args, student, given, kwargs)
    if seq2seq:
        apply_languages(student, args.source_language, args.target_language)
    else:
        apply_tokenizer_options(student, args)
    own = given if isinstance(given, ProcessorMixin) else student.tokenizer
    processing_class = student.image_inputs.processor if student.image_inputs else own
    plan = Plan(
        args, student, kwargs, isinstance(model, str), processing_class, [], TeacherSpec(), check_all(student, [])
    )
    # An adapter's folder has stop ids of its own, which a plain load does not read.
    base = describe(*student.homes[1], student.tokenizer) if student.homes[1:] else student
    plan.own_stop_ids, plan.uses_cache = base.own_stop_ids, getattr(student.config, "use_cache", True)
    columns, text_field = checked_columns(args.dataset_columns), getattr(args, "dataset_text_field", "text")
    plan.has_turns = has_turns(data[0] if data else None, columns, text_field)
    return plan


def _plan_own_code(plan: Plan) -> None:
    options = plan.options
    plan.metrics, plan.rewards = resolve_metrics(options.eval_metrics), resolve_rewards(options.reward_funcs)
    plan.toolbox = toolbox_of(options)
    if plan.toolbox is not None:
        for model in (plan.student, *(each.info for each in plan.sources if each.entry.align_tokenizers and each.info)):
            model.template_kwargs = template_for_tools(model.tokenizer, model.name)
        learn_to_parse(plan.student.tokenizer)


def _plan_step(plan: Plan) -> None:
    args, notes = plan.args, plan.compatibility.notes
    if args.quantization_aware:
        grid_of(args.quantization_aware)
        model = skeleton(plan.student.config, trust_remote_code=args.trust_remote_code)
        refuse_unless_roundable(model, args.quantization_aware)
    plan.terms = [spec for kind in TERMS for spec in kind.read(plan)]
    plan.rollouts = [spec for kind in ROLLOUTS for spec in kind.read(plan)]
    specs: list[StepSpec] = [*plan.rollouts, *plan.terms]
    for spec in specs:
        spec.check(plan)
        for need, option in spec.needs.items():
            plan.require(need, option)
    if args.sequence_parallel_size > 1:
        SequenceParallel().check(plan)
    notes += unused_options(args, OF_A_CONFIG + WITHOUT_A_TEACHER * (not plan.has_teacher))
    notes += unused_options(args, OF_A_PLAN, plan)
    learns_otherwise = args.ce_weight or args.terms or plan.rewards or args.quantization_aware
    if plan.has_teacher and not learns_otherwise and all(_is_student(plan, each) for each in plan.sources):
        notes.append(
            "Warning: the teacher is the student, and sees the same input, so the student can learn nothing. Name "
            "another teacher, or give this one a `teacher_system_prompt` or `use_privileged_context`."
        )


def _is_student(plan: Plan, source: Source) -> bool:
    entry = source.entry
    if entry.is_prompted or entry.import_path or entry.kind:
        return not (entry.is_prompted or entry.import_path)
    if not (plan.student_is_named and isinstance(source, Local) and isinstance(entry.model, str) and source.info):
        return False
    return are_one_model(plan.student, plan.student_kwargs, source.info, source.kwargs)
