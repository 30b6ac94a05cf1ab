"""Writes options.md from the configs' own fields."""

from dataclasses import MISSING, fields
from pathlib import Path

import gkd_plus
from gkd_plus.setup import options, rollout_options, teacher_options, vision_options

PAGE = Path(__file__).with_name("options.md")
OPENING = """# Options

Each is an argument of a config, a recipe key and a flag. A config also has all the options of the class that it
extends, and `gkd-plus JOB --help` lists those too. Recipes add TRL's `ScriptArguments`, `ModelConfig` and
`DatasetMixtureConfig`.
"""
CONFIGS = ("GKDConfig", "DistillationConfig", "SFTConfig", "Seq2SeqGKDConfig", "EmbeddingConfig", "AdaptorConfig")
GROUPS = {
    "Divergence": options.DivergenceOptions,
    "Teacher": options.TeacherNameOptions,
    "Kinds of teacher, and how much of one is used": teacher_options.TeacherKindOptions,
    "What the teacher alone sees": teacher_options.TeacherPromptOptions,
    "Hidden states": options.HiddenOptions,
    "Language models": options.TokenOptions,
    "Sampling": options.GenerationOptions,
    "Filters for sampling": rollout_options.FilterOptions,
    "Rewards and reuse": rollout_options.RewardOptions,
    "Tools": rollout_options.ToolOptions,
    "Images": vision_options.VisionOptions,
    "vLLM": options.VllmOptions,
}


def table(owner: type) -> str:
    """The options that `owner` itself declares."""
    rows = ["| Option | Default | Meaning |", "|---|---|---|"]
    for field in fields(owner):
        if field.name in owner.__annotations__ and field.init and field.default is not MISSING:
            default = "automatic" if field.name == "padding_free" else f"`{field.default}`"
            rows.append(f"| `{field.name}` | {default} | {field.metadata['help']} |")
    return "\n".join(rows)


def page() -> str:
    parts = [OPENING.rstrip()]
    for title, group in GROUPS.items():
        users = [f"`{name}`" for name in CONFIGS if issubclass(getattr(gkd_plus, name), group)]
        parts += [f"## {title}", f"In {', '.join(users)}.", table(group)]
    for name in (*CONFIGS, "ScriptArguments", "ModelConfig"):
        parts += [f"## Only in `{name}`", table(getattr(gkd_plus, name))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
