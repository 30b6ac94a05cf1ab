"""What no one part refuses: combinations of a whole run, and options that would have no effect in it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields

from transformers import TrainingArguments

from ..config.plan import Plan
from ..config.specs import Spec
from ..core.launch import uses_fsdp


def _uses_fsdp1(args: TrainingArguments) -> bool:
    version = (args.fsdp_plugin_args or {}).get("fsdp_version") or os.environ.get("FSDP_VERSION", 2)
    return uses_fsdp(args) and int(version) == 1


def _has_a_loss(plan: Plan) -> bool:
    args, is_rewarded = plan.args, plan.options.reward_funcs and plan.options.policy_weight
    return bool(args.distill_weight or args.ce_weight or args.hidden_weight or args.terms or is_rewarded)


class WholeRun(Spec):
    """These need only the options and the student, so they come before any teacher is looked up."""

    TITLE = "Any run"
    REFUSALS = {
        "`distill_weight`, `ce_weight` and `hidden_weight` are all 0. Raise at least one.": lambda _, plan: (
            not _has_a_loss(plan)
        ),
        "There is no teacher. Pass `teacher_model`, or set `teacher_model_name_or_path`.": lambda _, plan: (
            not plan.has_teacher and (not plan.is_seq2seq or plan.options.seq_kd or plan.args.hidden_weight)
        ),
        "`label_smoothing_factor` is not supported. Set it to 0.": lambda _, plan: plan.args.label_smoothing_factor,
        "`train_sampling_strategy='batch_rebalance'` is not supported. Leave it out: each step's rows are already "
        "grouped by length.": lambda _, plan: plan.args.train_sampling_strategy == "batch_rebalance",
        "Tensor, context and sequence parallelism are not supported. Use DDP, ZeRO or FSDP2.": lambda _, plan: (
            getattr(plan.args.parallelism_config, "non_data_parallel_size", 1) > 1
        ),
        "FSDP1 is not supported. Set `fsdp_version: 2`.": lambda _, plan: _uses_fsdp1(plan.args),
        "FSDP cannot wrap an encoder-decoder's shared embeddings. Use ZeRO-3 or DDP.": lambda _, plan: (
            plan.is_seq2seq and uses_fsdp(plan.args)
        ),
        "A server can run only a causal teacher. Load an encoder-decoder in the job.": lambda _, plan: (
            plan.is_seq2seq and any(entry.server_url for entry in plan.entries)
        ),
        "`align_tokenizers` works with causal models only. Train on the teacher's text from `gkd-plus generate` "
        "instead.": lambda _, plan: plan.is_seq2seq and any(entry.align_tokenizers for entry in plan.entries),
        "Only a causal student can call tools.": lambda _, plan: (
            plan.is_seq2seq and (plan.options.tools or plan.options.environment_factory)
        ),
        "A teacher's own prompt or tokenizer needs the rows' turns, which SFTTrainer's rows lose. Use GKDTrainer with "
        "`lmbda=0` and a `ce_weight`.": lambda _, plan: (
            plan.generation is None and any(entry.is_prompted or entry.align_tokenizers for entry in plan.entries)
        ),
        "Rows with images are padded. Leave out `padding_free` and `packing`.": lambda _, plan: (
            plan.student.image_inputs and (plan.args.padding_free or getattr(plan.args, "packing", False))
        ),
    }


@dataclass(frozen=True)
class Need:
    """Options that have an effect only where `is_met`. Elsewhere they get a note, or with `refuses` an error."""

    names: str
    what: str
    is_met: Callable[..., object]
    refuses: bool = False


def _samples(plan: Plan) -> object:
    return plan.generates or plan.options.eval_generate or getattr(plan.args, "predict_with_generate", False)


def _has_top_k(plan: Plan) -> bool:
    mode = plan.args.distillation_mode
    return mode == "topk_logits" or (mode != "sampled_token" and not all(each.is_whole for each in plan.sources))


def _vllm_mode(args: TrainingArguments) -> str | None:
    return args.vllm_mode if getattr(args, "use_vllm", False) else None


_OF_A_TEACHER = """teacher_model_init_kwargs teacher_sharding teacher_offload teacher_system_prompt teacher_max_length
    use_privileged_context privileged_context_column teacher_prompt_template align_tokenizers distillation_mode"""
_OF_A_STEP = "terms rollout micro_batch_tokens"
_OF_IMAGES = "processor_kwargs max_image_pixels fetch_image_urls lora_vision_tower"

# These are tested on the config, for every trainer.
OF_A_CONFIG = [
    Need("beta", "`divergence: jsd`", lambda args: args.divergence == "jsd"),
    Need("skew_alpha", "a skew KL", lambda args: args.divergence.startswith("skew_")),
    Need(
        "hidden_loss hidden_normalize hidden_layer_map encoder_hidden_layer_map",
        "a `hidden_weight`",
        lambda args: args.hidden_weight,
    ),
    Need("attention_layer_map", "an `attention_weight`", lambda args: args.attention_weight),
    Need("save_every_epochs", "`saves_per_epoch`", lambda args: args.saves_per_epoch),
    Need("eval_temperature", "`eval_generate` or `eval_metrics`", lambda args: args.eval_generate),
    Need("top_p top_k min_p", "a `temperature` above 0", lambda args: args.temperature, refuses=True),
    Need("vllm_mode vllm_model_impl vllm_structured_outputs_regex", "`use_vllm`", _vllm_mode),
    Need(
        "vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port",
        "`use_vllm` with `vllm_mode: server`",
        lambda args: _vllm_mode(args) == "server",
    ),
    Need(
        "vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_max_model_length vllm_tensor_parallel_size",
        "`use_vllm` with `vllm_mode: colocate`",
        lambda args: _vllm_mode(args) == "colocate",
    ),
    Need("num_completions_to_print log_unique_prompts", "`log_completions`", lambda args: args.log_completions),
    Need("packing_strategy", "`packing`", lambda args: args.packing or args.eval_packing),
    Need(
        "reward_weights policy_weight scale_rewards epsilon epsilon_high",
        "`reward_funcs`",
        lambda args: args.reward_funcs,
        refuses=True,
    ),
    Need(
        "distillation_is_clip",
        "`distillation_mode: sampled_token`",
        lambda args: args.distillation_mode == "sampled_token",
        refuses=True,
    ),
    Need(
        "max_tool_calling_iterations",
        "`tools` or `environment_factory`",
        lambda args: args.tools or args.environment_factory,
        refuses=True,
    ),
]
# For a run of a language model that has no teacher.
WITHOUT_A_TEACHER = [
    Need(f"{_OF_A_TEACHER} hidden_weight", "a teacher", lambda args: False, refuses=True),
    Need(
        "divergence beta distill_temperature distill_weight teacher_tokens_at_once lmbda",
        "a teacher",
        lambda args: False,
    ),
]
# For `SFTTrainer` where TRL's own step trains.
WITHOUT_A_STEP = [
    Need(f"{_OF_A_STEP} {_OF_IMAGES}", "a teacher, or a file of rows with images", lambda args: False, refuses=True),
    Need("ce_weight", "a teacher", lambda args: False),
]
OF_A_PLAN = [
    Need(
        "teacher_server_timeout",
        "`teacher_model_server_url`",
        lambda plan: any(entry.server_url for entry in plan.entries),
        refuses=True,
    ),
    Need("loss_top_k loss_add_tail", "`topk_logits`, or a server that gives its top k", _has_top_k, refuses=True),
    Need(
        "teacher_update_rate teacher_sync_steps",
        "`teacher_model_kind: ema`",
        lambda plan: any(entry.kind == "ema" for entry in plan.entries),
        refuses=True,
    ),
    Need(_OF_IMAGES, "images, and a student that takes them", lambda plan: plan.student.image_inputs, refuses=True),
    Need(
        "teacher_processor_kwargs",
        "images, and a second model that takes them",
        lambda plan: any(each.other_model and each.other_model.image_inputs for each in plan.sources),
        refuses=True,
    ),
    Need("chat_template_kwargs", "a causal student", lambda plan: not plan.is_seq2seq, refuses=True),
    Need(
        "loss_type truncation_mode eval_packing",
        "SFTTrainer",
        lambda plan: plan.generation is None,
        refuses=True,
    ),
    Need(
        "completion_only_loss assistant_only_loss pad_token",
        "SFTTrainer. Only the answers get a loss here, and padding is masked",
        lambda plan: plan.generation is None,
    ),
    Need(
        "ce_weight",
        "answers other than the student's own samples",
        lambda plan: not plan.generates or plan.options.lmbda < 1,
    ),
    Need("seq_kd loss_on", "an `lmbda` below 1", lambda plan: plan.options.lmbda < 1),
    Need("use_vllm", "an `lmbda` above 0", lambda plan: plan.options.lmbda > 0),
    Need(
        "temperature",
        "an `lmbda` above 0, or `seq_kd`",
        lambda plan: plan.generates or hasattr(plan.args, "max_completion_length"),
    ),
    Need(
        "top_p top_k min_p repetition_penalty max_new_tokens max_completion_length generation_batch_size "
        "generation_kwargs cache_implementation fixed_shape_decoding ds3_gather_for_generation",
        "samples, in training or in evaluation",
        _samples,
    ),
    Need(
        "dataloader_in_order average_tokens_across_devices",
        "a trainer whose result depends on its ranks",
        lambda plan: False,
    ),
]


def unused_options(args: TrainingArguments, needs: list[Need], facts: object = None) -> list[str]:
    """Raises for an option that is refused, and returns a note for each other. The needs are tested on `facts`."""
    defaults, notes = {each.name: each.default for each in fields(args) if each.init}, []
    for need in needs:
        changed = [name for name in need.names.split() if name in defaults and getattr(args, name) != defaults[name]]
        if changed and not need.is_met(facts or args):
            names = " and ".join(f"`{name}`" for name in changed)
            notes.append(f"{names} {'has' if len(changed) == 1 else 'have'} no effect without {need.what}.")
            if need.refuses:
                raise ValueError(f"{notes[-1]} Add that, or leave it out.")
    return notes
