"""Makes a run's `Plan` from its options, configs and tokenizers."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase, ProcessorMixin

from ..data.chat import PLAIN_TEMPLATE, Chat
from ..data.dialect import dialect_of
from ..data.messages import RowError
from ..data.prepare import Rows
from ..distributed import main_first, note
from ..evaluation.metrics import resolve_metrics, resolve_rewards
from ..generation.picking import FILTERS
from ..losses.features import layer_pairs
from ..models.shrink import depths
from ..teachers.compatibility import Compatibility, ModelInfo, check_all, describe
from ..teachers.identity import are_one_model
from ..teachers.loading import loading_kwargs
from ..types import COMPLETIONS, LOGITS, STATES
from .alignment import aligner_of
from .option_checks import refuse_unless_default
from .options import TokenArguments
from .plan import Plan
from .refusals import refuse_unsupported
from .rollout_refusals import refuse_by_mode, refuse_rollouts
from .teacher_plan import ModelSource, TeacherPlan, TeacherSource, listed_teachers, look_up
from .teacher_refusals import refuse_by_options, refuse_by_servers
from .tools import learn_to_parse, template_for_tools, toolbox_of
from .vision import VisionOptions, any_images, give_eyes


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
        if args.padding_free or getattr(args, "packing", False):
            raise ValueError("Rows with images are padded. Leave out `padding_free` and `packing`.")
        give_eyes(student, processing_class, args.processor_kwargs, student_kwargs)
    elif data:
        refuse_unless_default(args, "images, and a student that takes them", *VisionOptions.__annotations__)
    processing_class = student.eyes.processor if student.eyes else processing_class or student.tokenizer
    if not seq2seq:
        _apply_tokenizer_options(student, args)

    for each in teachers:
        look_up(each, args, student, student_kwargs)
    if student.eyes is not None:
        _plan_images(args, student, teachers)
    others = [each for each in teachers if each.info and not each.kind]
    aligned = others if getattr(args, "align_tokenizers", False) else []
    compatibility = check_all(student, [] if aligned else [each.info for each in others if each.info])
    if not seq2seq:
        _settle_chat_template(student, compatibility)
    for each in aligned:
        _align(each, student, compatibility)
    plan = Plan(args, student, student_kwargs, teachers, compatibility, processing_class, isinstance(model, str))
    plan.metrics = resolve_metrics(getattr(args, "eval_metrics", None))
    plan.uses_cache = getattr(student.config, "use_cache", True)
    _check_teachers(plan)
    _plan_rollouts(plan)
    return plan


def _plan_rollouts(plan: Plan) -> None:
    if (options := plan.generation) is None:
        return
    plan.rewards, plan.toolbox = resolve_rewards(options.reward_funcs), toolbox_of(options)
    if plan.toolbox is not None:
        for model in (plan.student, *(each.info for each in plan.teachers if each.aligner and each.info)):
            model.template_kwargs = template_for_tools(model.tokenizer, model.name)
        learn_to_parse(plan.student.tokenizer)
    is_filtered = any(getattr(options, name) not in (None, off) for name, off in FILTERS.items())
    if is_filtered and (plan.rewards or plan.samples_tokens):
        plan.compatibility.notes.append(
            "`top_p`, `top_k`, `min_p` and `repetition_penalty` change the samples, but not the probabilities in "
            "the loss. The gradient of `sampled_token` and of the policy term is then biased."
        )


def _plan_images(args: TokenArguments, student: ModelInfo, teachers: list[TeacherPlan]) -> None:
    if getattr(args, "use_vllm", False):
        raise ValueError("`use_vllm` cannot sample from images yet. Turn it off.")
    has_captions = getattr(args, "use_privileged_context", False)
    for each in teachers:
        if each.info is None or each.kind:
            continue
        if each.info.takes_images and each.server is None:
            give_eyes(each.info, None, args.teacher_processor_kwargs, each.kwargs)
        elif not has_captions:
            reason = "is on a server, which cannot be sent images yet" if each.info.takes_images else "takes no images"
            raise ValueError(
                f"The rows have images, but the teacher {each.name} {reason}. Load a vision-language teacher in the "
                "job, or give this one a caption with GKDTrainer's `use_privileged_context`."
            )
        elif each.info.tokenizer is None or not each.info.tokenizer.chat_template:
            each.info.tokenizer = student.tokenizer
    if not any(each.eyes and not each.kind for each in teachers):
        refuse_unless_default(args, "a second model that takes images", "teacher_processor_kwargs")


def _align(teacher: TeacherPlan, student: ModelInfo, compatibility: Compatibility) -> None:
    assert teacher.info is not None
    if teacher.info.config.is_encoder_decoder or teacher.info.tokenizer is None:
        raise ValueError(f"`align_tokenizers` needs a causal teacher with a tokenizer, which {teacher.name} is not.")
    own = check_all(teacher.info, [])
    if not teacher.info.tokenizer.chat_template:
        compatibility.notes.append(f"The teacher {teacher.name} has no chat template, so it gets a plain one.")
    _settle_chat_template(teacher.info, own)
    teacher.aligner = aligner_of(student, compatibility.stop_ids, teacher.info, own.stop_ids)
    compatibility.vocab = min(compatibility.vocab, len(teacher.aligner.maps[0].of_token[0]))


def _check_teachers(plan: Plan) -> None:
    args, notes = plan.args, plan.compatibility.notes
    refuse_by_servers(args, plan.teachers, plan.teachers_length)
    if args.distill_weight:
        plan.require(LOGITS, "`distill_weight`")
    if plan.generation is not None and plan.generation.seq_kd:
        plan.require(COMPLETIONS, "`seq_kd`")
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
        compatibility.notes.append("The student has no chat template. Conversations get a plain User/Assistant one.")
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
