"""Help and hints that need no heavy import, so that they come at once."""

import difflib
import json
import re
import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..config.foreign_options import gold_hint

# `docs/write_reference.py` makes it from the configs' own declarations, which cannot be imported without torch.
OPTIONS = Path(__file__).with_name("options.json")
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


def _jobs() -> dict[str, Any]:
    """For each job, the `names` of all its options, and the `sections` of its help."""
    return json.loads(OPTIONS.read_bytes())


def job_help(job: str, purpose: str) -> str:
    lines = [
        f"usage: gkd-plus {job} [--config RECIPE.yaml] [--OPTION VALUE ...]",
        "",
        f"{purpose[0].upper()}{purpose[1:]}.",
    ]
    lines.append("Each option is a key of the recipe, and a flag that overrides it. `gkd-plus init` writes a recipe.")
    for title, options in _jobs()[job]["sections"].items():
        lines += ["", f"{title}:"]
        for name, text in options.items():
            lines += textwrap.wrap(text, 100, initial_indent=f"  --{name:28} ", subsequent_indent=" " * 33)
    return "\n".join([*lines, "", "--help-all adds the other options of transformers and TRL, and every default."])


def unknown_option(name: str, known: Collection[str]) -> str:
    plain = name.lower().replace("-", "_")
    if hint := gold_hint([plain]):
        return hint
    jobs = _jobs()
    if plain not in known and plain in jobs["seq2seq"]["names"].split() and plain not in jobs["gkd"]["names"].split():
        return f"`{name}` is an option of `gkd-plus seq2seq`. With `inspect`, `eval` or `cache`, add `--job seq2seq`."
    close = [_SPELLINGS[plain]] if _SPELLINGS.get(plain) in known else difflib.get_close_matches(plain, known, 1, 0.5)
    return f"Unknown option `{name}`. " + (
        f"Did you mean `{close[0]}`?" if close else "`--help-all` lists the options."
    )


def refuse_mistyped_flags(job: str, words: list[str]) -> None:
    """The parser would refuse them too, but only after torch and TRL have been imported.

    A flag that is like no known one is left to the parser, since another version of a library may have it.
    """
    known = _jobs()[job]["names"].split()
    flags = [word[2:].partition("=")[0] for word in words if re.match(r"--\w[\w-]*(=|$)", word)]
    allowed = {*known, *(f"no_{name}" for name in known), "config"}
    unknown = [flag for flag in flags if flag.replace("-", "_") not in allowed]
    if any(flag in _SPELLINGS or difflib.get_close_matches(flag, known, 1, 0.8) for flag in unknown):
        raise ValueError(" ".join(unknown_option(flag, known) for flag in unknown))
