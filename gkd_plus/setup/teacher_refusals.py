"""Teachers that cannot work as they were asked for."""

from ..types import Teacher
from .option_checks import refuse_first, refuse_unless_default
from .options import TokenArguments
from .teacher_options import TeacherPromptOptions
from .teacher_plan import TeacherPlan


def _opening(teacher: TeacherPlan) -> str:
    return "" if teacher.id is None else f"Teacher `{teacher.id}`: "


def refuse_by_options(args: TokenArguments, teachers: list[TeacherPlan], seq2seq: bool) -> None:
    """Before anything is read or asked."""
    for teacher in teachers:
        refuse_first(_of_one(args, teacher, seq2seq), _opening(teacher))
    placed = args.teacher_sharding != "auto" or args.teacher_offload
    prompted = isinstance(args, TeacherPromptOptions) and args.prompts_teacher
    aligned = isinstance(args, TeacherPromptOptions) and args.align_tokenizers
    routed = any(each.id is not None for each in teachers)
    refusals = {
        "`teacher_sharding` and `teacher_offload` apply to a second model in the job, not to a server, a `Teacher` of "
        "your own or the `live` student. Leave them out.": placed
        and teachers
        and all(
            (each.url and not each.cache) or each.kind == "live" or isinstance(each.source, Teacher)
            for each in teachers
        ),
        "The student as its own teacher is loaded only once. Leave out `teacher_model_init_kwargs`.": teachers
        and args.teacher_model_init_kwargs
        and all(each.kind for each in teachers),
        "Several teachers need each row's `teacher_id`, which SFTTrainer's rows lose. Use GKDTrainer with `lmbda=0` "
        "and a `ce_weight`.": routed and not hasattr(args, "lmbda"),
        "The teacher's own prompt changes the length of the source, so the encoders' states cannot be compared. Set "
        "`hidden_weight=0`.": prompted and seq2seq and args.hidden_weight,
        "The teacher has a prompt of its own, but there is no teacher. Name one, or set "
        "`teacher_model_kind: base`.": prompted and not teachers,
        "`align_tokenizers` works with causal models only. Train on the teacher's text from `gkd-plus generate` "
        "instead.": aligned and seq2seq,
        "`align_tokenizers` cannot read a teacher cache. Drop `teacher_cache_dir`.": aligned and args.teacher_cache_dir,
        "`align_tokenizers` applies to another model, not to the student itself or to a `Teacher` of your own. Leave "
        "it out.": aligned and all(each.kind or isinstance(each.source, Teacher) for each in teachers),
    }
    refuse_first(refusals)
    served = any(each.url for each in teachers)
    if not served:
        refuse_unless_default(args, "`teacher_model_server_url`", "teacher_server_timeout")
    if args.distillation_mode != "topk_logits" and (not served or args.distillation_mode == "sampled_token"):
        needed = "`distillation_mode: topk_logits`" if served else "`teacher_model_server_url` or `topk_logits`"
        refuse_unless_default(args, needed, "loss_top_k", "loss_add_tail")


def _of_one(args: TokenArguments, teacher: TeacherPlan, seq2seq: bool) -> dict[str, object]:
    source = teacher.source
    loaded = source is not None and not isinstance(source, str)
    return {
        "The teacher must be a name, a transformers model, or a subclass of `gkd_plus.types.Teacher`.": loaded
        and not (isinstance(source, Teacher) or hasattr(source, "config")),
        "`teacher_model_init_kwargs` cannot apply to a teacher that is already loaded. Pass its name instead.": loaded
        and teacher.given_kwargs,
        "`hidden_weight` applies to a model, not to a `Teacher` of your own. Leave it out.": args.hidden_weight
        and isinstance(source, Teacher),
        "`teacher_cache_dir` replaces the teacher. Pass the teacher's name or nothing, not a loaded model.": loaded
        and teacher.cache,
        "A teacher on a server needs its checkpoint's name too, for its tokenizer and its head. Set "
        "`teacher_model_name_or_path`, and pass no loaded model.": teacher.url and not isinstance(source, str),
        "A server can run only a causal teacher. Load an encoder-decoder in the job.": teacher.url and seq2seq,
        "`teacher_model_kind` makes the student its own teacher. Name no other teacher or server.": teacher.kind
        and source is not None,
        "The student as its own teacher can be neither cached nor offloaded. For its base, name that model as the "
        "teacher in place of `teacher_model_kind`.": teacher.kind and (teacher.cache or args.teacher_offload),
    }


def refuse_by_servers(args: TokenArguments, teachers: list[TeacherPlan], longest_row: int | None) -> None:
    """Once each server has said what it can give."""
    servers = [each.server for each in teachers if each.server is not None]
    all_exact = servers and all(server.is_exact for server in servers) and args.distillation_mode != "topk_logits"
    if all_exact and (args.loss_top_k or not args.loss_add_tail):
        raise ValueError(
            "The server gives hidden states, and with them the whole vocabulary. Leave out `loss_top_k` and "
            "`loss_add_tail`."
        )
    softening = "temperature" if hasattr(args, "max_completion_length") else "distill_temperature"
    for teacher in teachers:
        if (server := teacher.server) is None:
            continue
        refusals = {
            "`align_tokenizers` needs the teacher's whole vocabulary, but this server gives only its top k. Serve the "
            "teacher for its hidden states, as docs/teachers.md shows.": not server.is_exact and teacher.aligner,
            f"A server applies no temperature to the log-probabilities that it gives. Set `{softening}` to 1, "
            "or serve the teacher for its hidden states.": not server.is_exact and args.distill_temperature != 1,
            "`full_logits` or `loss_top_k: 0` asks for the whole vocabulary, but this server gives only its top k. "
            "Serve the teacher for its hidden states, as docs/teachers.md shows.": not server.is_exact
            and (args.loss_top_k == 0 or args.distillation_mode == "full_logits"),
            f"The server scores rows of up to {server.context} tokens, and this run's may have {longest_row}. Lower "
            "`max_length` or `teacher_max_length`, or raise the server's `--max-model-len`.": server.context
            and (longest_row is None or longest_row > server.context),
        }
        refuse_first(refusals, _opening(teacher))
