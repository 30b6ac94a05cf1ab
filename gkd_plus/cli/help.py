"""Help and hints that need no heavy import, so that they come at once."""

import difflib
import re
import textwrap
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path

from ..hints import gold_hint

_CAUSAL, _SAMPLING, _TOKENS = "gkd distillation sft", "gkd distillation seq2seq", "gkd distillation sft seq2seq"
_ALL = f"{_TOKENS} embedding"
# The options that matter most: name, the jobs that have it, and what it does.
MAIN_OPTIONS = {
    "Models and data": [
        ("model_name_or_path", _ALL, "the student: a hub id or a folder"),
        ("teacher_model_name_or_path", _ALL, "the teacher"),
        ("teacher_model_server_url", _CAUSAL, "the vLLM or SGLang server that runs it, if the job should not"),
        ("align_tokenizers", "distillation", "allow a teacher with another tokenizer"),
        ("dataset_name", _ALL, "a JSONL, JSON, CSV or Parquet file, a folder or a hub id"),
        ("dataset_columns", _ALL, 'your own column names, such as \'{"question": "query"}\''),
        ("max_length", f"{_CAUSAL} embedding", "the most tokens in a row"),
        ("output_dir", _ALL, "where the run is saved"),
    ],
    "What is learned": [
        ("lmbda", "gkd seq2seq", "the share of training on the student's own samples. 1 needs no answers"),
        ("seq_kd", "gkd seq2seq", "train the rest on the teacher's samples, not on the data's answers"),
        ("beta", _ALL, "0 is forward KL, 1 is reverse KL, and between them is JSD"),
        ("ce_weight", _ALL, "the weight of cross-entropy beside the divergence"),
        ("max_new_tokens", "gkd sft seq2seq", "the most tokens in a sample"),
        ("max_completion_length", "distillation", "the most tokens in a sample"),
        ("temperature", _SAMPLING, "of sampling"),
        ("teacher_system_prompt", _SAMPLING, "a prompt that only the teacher sees"),
        (
            "reward_funcs",
            "distillation",
            "with --num_generations, rewards beside the teacher, given like --eval_metrics",
        ),
        ("packing", "sft", "join short rows into long ones"),
    ],
    "Training": [
        ("use_peft", _ALL, "train a LoRA adapter"),
        ("lora_r", _ALL, "its rank"),
        ("learning_rate", _ALL, "about 2e-4 with LoRA, and 1e-5 without"),
        ("num_train_epochs", _ALL, "passes over the data"),
        ("max_steps", _ALL, "stop after so many steps instead"),
        ("per_device_train_batch_size", _ALL, "rows in a micro-batch"),
        ("gradient_accumulation_steps", _ALL, "micro-batches in a step"),
        ("resume_from_checkpoint", _ALL, "true for the last whole checkpoint, or a checkpoint's folder"),
    ],
    "Memory": [
        ("dtype", _ALL, "the student's: bfloat16, float16 or float32"),
        ("teacher_model_init_kwargs", _ALL, 'how the teacher is loaded, such as \'{"dtype": "bfloat16"}\''),
        ("teacher_sharding", _TOKENS, "`shard` spreads the teacher over the GPUs"),
        ("teacher_cache_dir", _TOKENS, "read the teacher from what `gkd-plus cache` stored"),
    ],
    "Evaluation and export": [
        ("eval_dataset_name", _ALL, "rows to evaluate on"),
        ("test_split_size", _ALL, "or the share of the data to hold out"),
        ("eval_metrics", _TOKENS, "answer_match, token_f1, exact_match, rougeL, valid_json or module:function"),
        ("eval_strategy", _ALL, "`epoch`, or `steps` with --eval_steps, to evaluate along the way"),
        ("metric_for_best_model", _ALL, "with --load_best_model_at_end, what chooses the saved checkpoint"),
        ("save_merged_model", _TOKENS, "also save the student with its adapter merged in"),
    ],
}
# What other trainers, and earlier versions of TRL's, call our options.
_SPELLINGS = {
    "max_completion_length": "max_new_tokens",
    "max_seq_length": "max_length",
    "model": "model_name_or_path",
    "student": "model_name_or_path",
    "teacher": "teacher_model_name_or_path",
    "teacher_model": "teacher_model_name_or_path",
    "teacher_model_name": "teacher_model_name_or_path",
    "teacher_model_revision": "teacher_model_init_kwargs",
    "data": "dataset_name",
    "dataset": "dataset_name",
    "evaluation_strategy": "eval_strategy",
    "max_new_tokens": "max_completion_length",
    "distillation_topk": "loss_top_k",
    "distillation_add_tail": "loss_add_tail",
    "distillation_alpha": "beta",
    "lambda": "lmbda",
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "batch_size": "per_device_train_batch_size",
    "warmup_ratio": "warmup_steps",
    "lora_rank": "lora_r",
}
_OF_SEQ2SEQ = ("max_target_length", "encoder_hidden_layer_map", "predict_with_generate", "generation_max_length")
# The files whose classes declare options, by package.
_DECLARED_IN = {
    "transformers": "training_args.py training_args_seq2seq.py",
    "trl": "trainer/base_config.py trainer/sft_config.py trainer/model_config.py experimental/gkd/gkd_config.py "
    "scripts/utils.py",
    "gkd_plus": "setup/options.py setup/teacher_options.py setup/rollout_options.py setup/vision_options.py "
    "cli/arguments.py trainers/gkd.py trainers/sft.py trainers/seq2seq.py "
    "trainers/embedding.py",
}
_ONLY_FOR = {
    "embedding": {"sentence_transformers": "base/training_args.py sentence_transformer/training_args.py"},
    "distillation": {"trl": "trainer/distillation_config.py", "gkd_plus": "trainers/distillation.py"},
}


def job_help(job: str, purpose: str) -> str:
    lines = [
        f"usage: gkd-plus {job} [--config RECIPE.yaml] [--OPTION VALUE ...]",
        "",
        f"{purpose[0].upper()}{purpose[1:]}.",
    ]
    lines.append("Each option is a key of the recipe, and a flag that overrides it. `gkd-plus init` writes a recipe.")
    for title, options in MAIN_OPTIONS.items():
        lines += ["", f"{title}:"]
        for name, _, text in (option for option in options if job in option[1].split()):
            lines += textwrap.wrap(text, 100, initial_indent=f"  --{name:29}", subsequent_indent=" " * 33)
    return "\n".join([*lines, "", "--help-all lists every option, with its default."])


def unknown_option(name: str, known: Collection[str]) -> str:
    plain = name.lower().replace("-", "_")
    if hint := gold_hint([plain]):
        return hint
    if plain in _OF_SEQ2SEQ and plain not in known:
        return f"`{name}` is an option of `gkd-plus seq2seq`. With `inspect`, `eval` or `cache`, add `--job seq2seq`."
    close = [_SPELLINGS[plain]] if _SPELLINGS.get(plain) in known else difflib.get_close_matches(plain, known, 1, 0.5)
    return f"Unknown option `{name}`. " + (
        f"Did you mean `{close[0]}`?" if close else "`--help-all` lists the options."
    )


def declared_options(job: str) -> set[str] | None:
    """At least every option of the job, read from the classes' source. None if a library has moved its files."""
    names = set()
    for package, files in [*_DECLARED_IN.items(), *_ONLY_FOR.get(job, {}).items()]:
        spec = find_spec(package)
        for file in files.split():
            if spec is None or spec.origin is None or not (path := Path(spec.origin).parent / file).is_file():
                return None
            names |= set(re.findall(r"^    ([a-z]\w*): ", path.read_text(encoding="utf-8"), re.M))
    return names


def refuse_mistyped_flags(job: str, words: list[str]) -> None:
    """The parser would refuse them too, but only after torch and TRL have been imported."""
    if (known := declared_options(job)) is None:
        return
    flags = [word[2:].partition("=")[0] for word in words if re.match(r"--\w[\w-]*(=|$)", word)]
    allowed = {*known, *(f"no_{name}" for name in known), "config"}
    if unknown := [flag for flag in flags if flag.replace("-", "_") not in allowed]:
        raise ValueError(" ".join(unknown_option(flag, known) for flag in unknown))
