"""Options that would have no effect in a run. Each is named in one line, or refused if it was meant to matter."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial

from transformers import TrainingArguments

from ..config.plan import Plan


@dataclass(frozen=True)
class Need:
    """The options of these `names` have an effect only where it `is_met`."""

    names: str
    what: str
    is_met: Callable[..., object] = lambda facts: False
    refuses: bool = False


Demand = partial(Need, refuses=True)


def _samples(plan: Plan) -> object:
    return plan.generates or plan.options.eval_generate or getattr(plan.args, "predict_with_generate", False)


def _has_top_k(plan: Plan) -> bool:
    mode = plan.args.distillation_mode
    return mode == "topk_logits" or (mode != "sampled_token" and not all(each.is_whole for each in plan.sources))


def _trains_on_given_answers(plan: Plan) -> object:
    return not plan.generates or plan.options.lmbda < 1 or plan.args.rollout


def _teacher_takes_images(plan: Plan) -> bool:
    return any(each.other_model and each.other_model.image_inputs for each in plan.sources)


_HIDDEN = "hidden_loss hidden_normalize hidden_layer_map hidden_layer_weights encoder_hidden_layer_map"
_REWARDS = "reward_weights reward_threshold policy_weight scale_rewards epsilon epsilon_high"
_IMAGES = "processor_kwargs max_image_pixels fetch_image_urls lora_vision_tower"
_PREDICTING = "generation_max_length generation_num_beams generation_config"
_AVERAGE = "teacher_update_rate teacher_sync_steps"
_SERVER = "vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port"
_COLOCATED = "vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_max_model_length vllm_tensor_parallel_size"
_SAMPLING = """top_p top_k min_p repetition_penalty max_new_tokens max_completion_length generation_batch_size
    generation_kwargs cache_implementation fixed_shape_decoding ds3_gather_for_generation"""
_TEACHERS_ROWS = """teacher_system_prompt use_privileged_context privileged_context_column teacher_prompt_template
    align_tokenizers teacher_max_length"""
_TEACHER = """divergence beta distill_temperature distill_weight hidden_weight logits_loss lmbda cold_start
    distillation_mode teacher_model_init_kwargs teacher_model_revision teacher_sharding teacher_offload
    teacher_tokens_at_once"""

OF_A_CONFIG = [  # For every trainer.
    Need("beta", "`divergence: jsd`", lambda args: args.divergence == "jsd"),
    Need("skew_alpha", "a skew KL", lambda args: args.divergence.startswith("skew_")),
    Need(_HIDDEN, "a `hidden_weight`", lambda args: args.hidden_weight),
    Need("attention_layer_map attention_layer_weights", "an `attention_weight`", lambda args: args.attention_weight),
    Need("save_every_epochs", "`saves_per_epoch`", lambda args: args.saves_per_epoch),
    Need("eval_temperature", "`eval_generate` or `eval_metrics`", lambda args: args.eval_generate),
    Need("vllm_mode vllm_model_impl vllm_structured_outputs_regex", "`use_vllm`", lambda args: args.use_vllm),
    Need(_SERVER, "a vLLM server for the student", lambda args: args.use_vllm and args.vllm_mode == "server"),
    Need(_COLOCATED, "a colocated vLLM", lambda args: args.use_vllm and args.vllm_mode == "colocate"),
    Need("num_completions_to_print log_unique_prompts", "`log_completions`", lambda args: args.log_completions),
    Need("packing_strategy", "`packing`", lambda args: args.packing or args.eval_packing),
    Need("truncation_mode", "a `max_length`", lambda args: args.max_length),
    Need(_PREDICTING, "`predict_with_generate`", lambda args: args.predict_with_generate),
    Need("sortish_sampler", "an older transformers. Use `train_sampling_strategy`"),
    Demand("eval_group_by", "`eval_metrics`", lambda args: args.eval_metrics),
    Demand("top_p top_k min_p", "a `temperature` above 0", lambda args: args.temperature),
    Demand(_REWARDS, "`reward_funcs`", lambda args: args.reward_funcs),
    Need("scale_rewards", "GRPO's groups, which `reward_threshold` replaces", lambda x: x.reward_threshold is None),
]
OF_A_PLAN = [  # For a trainer that has a step.
    Demand("distillation_is_clip", "`distillation_mode: sampled_token`", lambda plan: plan.samples_tokens),
    Demand("max_tool_calling_iterations", "`tools` or `environment_factory`", lambda plan: plan.toolbox),
    Demand(
        "teacher_server_timeout", "`teacher_model_server_url`", lambda plan: any(x.server_url for x in plan.entries)
    ),
    Demand("loss_top_k loss_add_tail", "`topk_logits`, or a server that gives its top k", _has_top_k),
    Demand(_AVERAGE, "`teacher_model_kind: ema`", lambda plan: any(x.kind == "ema" for x in plan.entries)),
    Demand(_IMAGES, "images, and a student that takes them", lambda plan: plan.student.image_inputs),
    Demand("teacher_processor_kwargs", "images, and a second model that takes them", _teacher_takes_images),
    Demand("chat_template_kwargs", "a causal student", lambda plan: not plan.is_seq2seq),
    Demand("loss_type truncation_mode eval_packing", "SFTTrainer", lambda plan: not plan.generation),
    Need("completion_only_loss assistant_only_loss pad_token", "SFTTrainer", lambda plan: not plan.generation),
    Need("ce_weight", "an `lmbda` below 1, other than in evaluation", _trains_on_given_answers),
    Need(
        "seq_kd loss_on",
        "an `lmbda` below 1 or a `cold_start`, other than in evaluation",
        lambda plan: _trains_on_given_answers(plan) or plan.options.cold_start,
    ),
    Need("use_vllm", "an `lmbda` above 0", lambda plan: plan.options.lmbda > 0),
    Need(
        "temperature", "samples in training", lambda plan: plan.generates or hasattr(plan.args, "cache_implementation")
    ),
    Need(_SAMPLING, "samples, in training or in evaluation", _samples),
    Need("dataloader_in_order average_tokens_across_devices", "TRL's own way of loading and averaging batches"),
]
WITHOUT_A_TEACHER = [Demand(_TEACHERS_ROWS, "a teacher"), Need(_TEACHER, "a teacher")]
WITH_MSE = [Need("divergence beta skew_alpha distill_temperature", "a `logits_loss` other than `mse`")]
FOR_EMBEDDINGS = [
    Need("reranked_negatives", "a cross-encoder as the teacher", lambda run: run["reranks"]),
    Need("ce_weight divergence beta skew_alpha", "our contrastive loss", lambda run: run["is_contrastive"]),
]
WITHOUT_A_STEP = [  # For `SFTTrainer` where TRL's own step trains.
    Demand(
        f"terms rollout micro_batch_tokens sequence_parallel_size {_IMAGES}", "a teacher, or a file of rows with images"
    ),
    Demand(f"{_AVERAGE} teacher_server_timeout loss_top_k loss_add_tail teacher_processor_kwargs", "a teacher"),
    Demand("quantization_aware", "a teacher, such as `teacher_model_kind: base`"),
    Need("ce_weight", "a teacher"),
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
