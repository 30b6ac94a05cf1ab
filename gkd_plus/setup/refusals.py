"""Combinations of options that cannot work."""

import os
import re
from pathlib import Path

from peft import PeftConfig
from transformers import PreTrainedConfig

from .launch import refuse_data_parallel, uses_fsdp
from .option_checks import refuse_first
from .options import TokenArguments


def refuse_unsupported(args: TokenArguments, has_teacher: bool, seq2seq: bool) -> None:
    refuse_data_parallel(args)
    on_policy, cached, absent = getattr(args, "lmbda", 0) > 0, bool(args.teacher_cache_dir), not has_teacher
    parallel = args.parallelism_config
    fsdp_version = (args.fsdp_plugin_args or {}).get("fsdp_version") or os.environ.get("FSDP_VERSION", 2)
    refusals = {
        "There is no teacher. Pass `teacher_model`, or set `teacher_model_name_or_path`.": absent
        and (not seq2seq or args.seq_kd or args.hidden_weight),
        "The teacher cache holds only final hidden states of fixed completions. Set `lmbda=0` and `hidden_weight=0`, "
        "or drop `teacher_cache_dir`.": cached and (on_policy or args.hidden_weight),
        "With only `ce_weight`, the student's samples have no loss. Set `lmbda=0` or a `distill_weight`.": on_policy
        and not (absent or args.distill_weight or args.hidden_weight or getattr(args, "reward_funcs", None)),
        "`label_smoothing_factor` is not supported. Set it to 0.": args.label_smoothing_factor,
        "`train_sampling_strategy='batch_rebalance'` is not supported. Leave it out: each step's rows are already "
        "grouped by length.": args.train_sampling_strategy == "batch_rebalance",
        "Tensor, context and sequence parallelism are not supported. Use DDP, ZeRO or FSDP2.": parallel is not None
        and parallel.non_data_parallel_size > 1,
        "FSDP cannot wrap an encoder-decoder's shared embeddings. Use ZeRO-3 or DDP.": seq2seq and uses_fsdp(args),
        "FSDP1 is not supported. Set `fsdp_version: 2`.": int(fsdp_version) == 1 and uses_fsdp(args),
    }
    refuse_first(refusals)


def refuse_to_overwrite_teacher(output_dir: str, *names: str) -> None:
    """`names` are the teacher's, and its base model's if it is an adapter."""
    for name in names:
        if name and Path(name).is_dir() and Path(output_dir).is_dir() and Path(name).samefile(output_dir):
            raise ValueError(
                f"`output_dir` is the teacher's folder {name}, which saving would overwrite. Choose another."
            )


def refuse_to_overwrite_base(output_dir: str, base: str) -> None:
    """An adapter only names its base, so that must stay as it is."""
    folder, path = Path(output_dir).resolve(), Path(base).resolve()
    is_the_runs = path == folder or (path.parent == folder and re.fullmatch(r"merged|checkpoint-\d+", path.name))
    if base and is_the_runs:
        raise ValueError(
            f"The adapter's base {base} lies in `output_dir`, where this run would replace it. Choose another "
            "`output_dir`."
        )


def refuse_for_vllm(
    args: TokenArguments, config: PreTrainedConfig, peft_config: PeftConfig | None, custom_sampling: bool = False
) -> None:
    """`config` is the student's."""
    if not args.use_vllm:
        return
    if custom_sampling:
        raise ValueError("vLLM does not call your `generate_on_policy_outputs`. Drop the override, or `use_vllm`.")
    if not config.name_or_path:
        raise ValueError("vLLM loads the student from disk. Save it and pass its folder, or drop `use_vllm`.")
    copied = {"lm_head", "embed_tokens"} & set(getattr(peft_config, "modules_to_save", None) or ())
    if copied and config.tie_word_embeddings and not getattr(peft_config, "ensure_weight_tying", False):
        raise ValueError(
            f"`modules_to_save` trains {sorted(copied)} apart from the layer that it is tied to, and vLLM holds the "
            "two as one tensor. Drop `use_vllm`, or train one shared copy: "
            "`LoraConfig(modules_to_save=['embed_tokens'], ensure_weight_tying=True)`."
        )
