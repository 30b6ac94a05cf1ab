"""Combinations of a whole run that no one part refuses."""

import os

from transformers import TrainingArguments

from ..config.plan import Plan
from ..config.specs import Spec
from ..core.launch import uses_fsdp


def _uses_fsdp1(args: TrainingArguments) -> bool:
    version = (args.fsdp_plugin_args or {}).get("fsdp_version") or os.environ.get("FSDP_VERSION", 2)
    return uses_fsdp(args) and int(version) == 1


def _splits_models(args: TrainingArguments) -> bool:
    """`accelerate launch` hands its own config over in the environment."""
    is_launched_so = os.environ.get("ACCELERATE_USE_PARALLELISM_CONFIG", "").lower() == "true"
    sizes = [int(os.environ.get(f"PARALLELISM_CONFIG_{kind}_SIZE", 1)) for kind in ("TP", "CP", "SP") if is_launched_so]
    return max([getattr(args.parallelism_config, "non_data_parallel_size", 1), *sizes]) > 1


def _has_a_loss(plan: Plan) -> bool:
    args, is_rewarded = plan.args, plan.options.reward_funcs and plan.options.policy_weight
    return bool(args.distill_weight or args.ce_weight or args.hidden_weight or args.terms or is_rewarded)


class WholeRun(Spec):
    """These need only the options and the student, so they come before any teacher is looked up."""

    TITLE = "The run as a whole"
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
        "A `parallelism_config` for tensor, context or sequence parallelism is not supported. Use DDP, ZeRO or FSDP2, "
        "and `sequence_parallel_size` to split rows.": lambda _, plan: _splits_models(plan.args),
        "FSDP1 is not supported. Set `fsdp_version: 2`.": lambda _, plan: _uses_fsdp1(plan.args),
        "FSDP cannot wrap an encoder-decoder's shared embeddings. Use ZeRO-3 or DDP.": lambda _, plan: (
            plan.is_seq2seq and uses_fsdp(plan.args)
        ),
        "A server can run only a causal teacher. Load an encoder-decoder in the job.": lambda _, plan: (
            plan.is_seq2seq and any(entry.server_url for entry in plan.entries)
        ),
        "`align_tokenizers` works with causal models only. Train on the teacher's text from `gkd-plus generate` "
        "instead.": lambda _, plan: plan.is_seq2seq and any(entry.align_tokenizers for entry in plan.entries),
        "`quantization_aware` is for causal students of text, which sample without vLLM. Leave it out, or leave out "
        "`use_vllm`.": lambda _, plan: (
            plan.args.quantization_aware
            and (plan.is_seq2seq or plan.student.takes_images or getattr(plan.args, "use_vllm", False))
        ),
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
