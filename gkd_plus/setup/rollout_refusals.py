"""Ways of sampling, and of learning from samples, that cannot work as they were asked for."""

from ..distributed import world_size
from .option_checks import refuse_first, refuse_unless_default
from .options import GenerationOptions, TokenArguments


def refuse_by_mode(args: TokenArguments) -> None:
    mode = args.distillation_mode
    if mode not in ("topk_logits", "sampled_token"):
        return
    own = getattr(args, "generation_kwargs", None) or {}
    sampled, is_reverse = mode == "sampled_token", args.divergence_spec().kind == "reverse_kl"
    refusals = {
        "it does not know the rest of the teacher's distribution, so it cannot soften it. Set `distill_temperature`, "
        "or DistillationConfig's `temperature`, to 1.": args.distill_temperature != 1,
        "`align_tokenizers` needs the whole vocabulary. Use `full_logits`.": getattr(args, "align_tokenizers", False),
        "`loss_top_k: 0` asks for the whole vocabulary. Raise it.": args.loss_top_k == 0,
        "it estimates reverse KL. Set `divergence: reverse_kl`.": sampled and not is_reverse,
        "it needs the student's own samples. Set `lmbda: 1` in GKDTrainer.": sampled and getattr(args, "lmbda", 0) != 1,
        "its estimate holds for samples from the student's own distribution. Set `temperature: 1`.": sampled
        and own.get("temperature", getattr(args, "temperature", 1)) not in (0, 1),
    }
    refuse_first(refusals, f"With `distillation_mode: {mode}`, ")


def refuse_rollouts(args: TokenArguments, has_teacher: bool, seq2seq: bool) -> None:
    if not isinstance(args, GenerationOptions):
        return
    has_tools, on_policy = args.tools or args.environment_factory, args.lmbda > 0 and has_teacher
    ranks = 1 if args.accelerator_config.split_batches else world_size()
    rows = args.per_device_train_batch_size * args.gradient_accumulation_steps * ranks
    refusals = {
        "Rewards, tools and `num_iterations` apply to the student's own samples. Name a teacher, and raise `lmbda` "
        "above 0.": not on_policy and (args.reward_funcs or has_tools or (args.num_iterations > 1 and not args.seq_kd)),
        "`num_generations` would repeat the data set's answers. Set `lmbda: 1` or `seq_kd: true`.": args.num_generations
        > 1
        and not (has_teacher and (args.lmbda == 1 or args.seq_kd)),
        f"A step's {rows} rows must be whole groups of `num_generations`. Change that, the batch size or "
        "`gradient_accumulation_steps`.": rows % args.num_generations,
        "A reward counts against those of its prompt's other samples. Set `num_generations` to 2 or more, such as 8. "
        "To only measure the student, use `eval_metrics`.": args.reward_funcs and args.num_generations < 2,
        "`reward_weights` must have one number for each of the `reward_funcs`.": args.reward_weights
        and len(args.reward_weights) != len(args.reward_funcs or ()),
        "Only a causal student can call tools.": has_tools and seq2seq,
        "The teacher cannot call tools. Turn `seq_kd` off.": has_tools and args.seq_kd,
        "An encoder-decoder has no chat template. Leave out `chat_template_kwargs`.": args.chat_template_kwargs
        and seq2seq,
    }
    refuse_first(refusals)
    if not args.reward_funcs:
        refuse_unless_default(args, "`reward_funcs`", "policy_weight", "scale_rewards", "epsilon", "epsilon_high")
    if args.distillation_mode != "sampled_token":
        refuse_unless_default(args, "`distillation_mode: sampled_token`", "distillation_is_clip")
    if not has_tools:
        refuse_unless_default(args, "`tools` or `environment_factory`", "max_tool_calling_iterations")
    if not args.temperature:
        refuse_unless_default(args, "a `temperature` above 0", "top_p", "top_k", "min_p")
