"""Writes what follows from the code's own declarations: the manual's reference pages, and the commands' help."""

import argparse
import inspect
import json
import re
import textwrap
from dataclasses import MISSING, fields
from pathlib import Path

import gkd_plus
from gkd_plus.cli.help import OPTIONS
from gkd_plus.cli.main import command_line
from gkd_plus.cli.recipes.recipe import JOBS, parser_of
from gkd_plus.config.declaring import declared
from gkd_plus.config.specs import Spec
from gkd_plus.config.teacher_entries import SETTINGS
from gkd_plus.wiring import unused_options as unused

OPENING = """# Options

Each is an argument of a config, a recipe key and a flag. A config also has all the options of the class that it
extends, and `gkd-plus JOB --help-all` lists those too. Recipes add TRL's `ScriptArguments`, `ModelConfig` and
`DatasetMixtureConfig`."""
COMBINATIONS = """# What combines

Any teacher, rollout and loss combine, but for the cases on this page. Each is found before any weights load.

A term or a rollout also needs the teacher to provide what it reads: `logits` for the divergence, `completions`
for `seq_kd`, and `states` for `hidden_weight`. [Teachers](../guides/teachers.md) shows which of them provide what."""
COMMANDS = """# Commands

`python -m gkd_plus` is the same as `gkd-plus`, and suits `accelerate launch -m`. Bad input ends in one message and a
non-zero exit."""
API = """# The Python API

Each of these is imported from `gkd_plus`. Each trainer has a config of its name, whose fields are the
[options](options.md). `LOGITS` and `COMPLETIONS` name what a [teacher](../guides/extending.md) provides.
`get_peft_config` and `get_quantization_config` are TRL's."""
CONFIGS = ("GKDConfig", "DistillationConfig", "SFTConfig", "Seq2SeqGKDConfig", "EmbeddingConfig", "AdaptorConfig")
CONFIGS += ("ClassifierConfig",)
# The options of transformers and TRL that most runs set. `--help` shows them before all of ours.
USUAL = {
    "model_name_or_path": "The student: a hub id or a folder.",
    "dataset_name": "A JSONL, JSON, CSV or Parquet file, a folder or a hub id.",
    "test_split_size": "The share of the data to hold out for evaluation.",
    "output_dir": "Where the run is saved.",
    "use_peft": "Train a LoRA adapter.",
    "lora_r": "Its rank.",
    "dtype": "The student's: bfloat16, float16 or float32.",
    "learning_rate": "About 2e-4 with LoRA, and 1e-5 without.",
    "num_train_epochs": "Passes over the data.",
    "max_steps": "Stop after so many steps instead.",
    "per_device_train_batch_size": "Rows in a micro-batch.",
    "gradient_accumulation_steps": "Micro-batches in a step.",
    "max_completion_length": "The most tokens in a sample.",
    "eval_strategy": "`epoch`, or `steps` with --eval_steps, to evaluate along the way.",
    "metric_for_best_model": "With --load_best_model_at_end, what chooses the saved checkpoint.",
    "resume_from_checkpoint": "True for the last whole checkpoint, or a checkpoint's folder.",
}


def own_options(owner):
    return [each for each in fields(owner) if each.name in vars(owner).get("__annotations__", ()) and each.init]


def groups(*classes):
    """The classes of options that these are made of. The first line of each one's docstring is its title."""
    kinds = dict.fromkeys(kind for each in classes for kind in reversed(each.__mro__))
    return [
        kind for kind in kinds if kind.__module__.startswith("gkd_plus.config.") and kind.__name__.endswith("Options")
    ]


def table(heads, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])


def options_table(owner):
    def default(each):
        return "automatic" if each.name == "padding_free" else f"`{each.default}`"

    own = [each for each in own_options(owner) if each.default is not MISSING]
    return table(["Option", "Default", "Meaning"], [(f"`{x.name}`", default(x), x.metadata["help"]) for x in own])


def options_page():
    configs, parts = {name: getattr(gkd_plus, name) for name in CONFIGS}, [OPENING]
    for group in groups(*configs.values()):
        users = [f"`{name}`" for name, config in configs.items() if issubclass(config, group)]
        parts += [f"## {group.__doc__}", f"In {', '.join(users)}.", options_table(group)]
    settings = [
        (f"`{name}`", each.metadata["help"] or f"`{each.metadata['flat']}`, for this teacher alone.")
        for name, each in SETTINGS.items()
    ]
    parts += ["## An entry of `teachers`", table(["Setting", "Meaning"], settings)]
    for name in (*CONFIGS, "ScriptArguments", "ModelConfig"):
        parts += [f"## Only in `{name}`", options_table(getattr(gkd_plus, name))]
    return re.sub(r"\]\((?=[\w-]+\.md)", "](../guides/", "\n\n".join(parts)) + "\n"


def specs(kind=Spec):
    return [each for sub in kind.__subclasses__() for each in (sub, *specs(sub))]


def combinations_page():
    ours = sorted(
        {kind for kind in specs() if kind.__module__.startswith("gkd_plus.")}, key=lambda kind: kind.__module__
    )
    refused = [(kind.TITLE, text) for kind in ours for text in vars(kind).get("REFUSALS", ())]
    needs = [*unused.OF_A_CONFIG, *unused.OF_A_PLAN, *unused.WITHOUT_A_TEACHER, *unused.WITHOUT_A_STEP]
    needs += [*unused.WITH_MSE, *unused.FOR_EMBEDDINGS]
    idle = [
        (", ".join(f"`{name}`" for name in need.names.split()), need.what, "refused" if need.refuses else "a note")
        for need in needs
    ]
    parts = [COMBINATIONS, "## Refusals", table(["With", "The message"], refused), "## Options that need another"]
    return "\n\n".join([*parts, table(["Option", "Has no effect without", "Otherwise"], idle)]) + "\n"


def help_of(job):
    kinds = parser_of(job).dataclass_types
    names = {each.name for kind in kinds for each in fields(kind) if each.init}
    texts = {name: about for kind in kinds for name, about in reversed(declared(kind))}
    texts = {
        name: re.sub(r"\[(.*?)\]\((.*?)\)", r"\1 (docs/guides/\2)", text)
        for name, text in texts.items()
        if name in names
    }
    sections = {"Models, data and training": {name: text for name, text in USUAL.items() if name in names}}
    for group in groups(*kinds):
        sections[group.__doc__] = {each.name: texts.pop(each.name) for each in own_options(group) if each.name in texts}
    return {"sections": sections | {"Further options": texts}, "names": " ".join(sorted(names))}


def commands_page():
    (commands,) = (each for each in command_line()._actions if isinstance(each, argparse._SubParsersAction))
    parts = [COMMANDS]
    for choice in commands._choices_actions:
        parser = commands.choices[choice.dest]
        purpose, more = (_sentence(text) for text in (choice.help, parser.epilog or ""))
        more = (
            "It takes `--config RECIPE.yaml`, and any [option](options.md) as a flag." if choice.dest in JOBS else more
        )
        parts += [f"## gkd-plus {choice.dest}", f"{purpose} {more}".strip()]
        if arguments := [_argument(each) for each in parser._actions if each.dest != "help"]:
            parts.append(table(["Argument", "Default", "Meaning"], arguments))
    return "\n\n".join(parts) + "\n"


def _sentence(text):
    return text and f"{text[0].upper()}{text[1:].rstrip('.')}."


def _argument(action):
    name, has_default = (action.option_strings or [action.dest.upper()])[0], action.default not in (None, False, [None])
    default = "required" if action.required else f"`{action.default}`" if has_default else ""
    choices = f" One of {', '.join(f'`{each}`' for each in action.choices)}." if action.choices else ""
    return f"`{name}`", default, (_sentence(action.help or "") + choices).strip()


def api_page():
    parts = [API]
    for name in sorted(gkd_plus.__all__, key=str.casefold):
        thing = getattr(gkd_plus, name)
        if name in CONFIGS or isinstance(thing, str) or not thing.__module__.startswith("gkd_plus."):
            continue
        parts += [f"## {name}", *_described(name, thing)]
        if isinstance(thing, type) and not name.endswith(("Trainer", "Parser", "Callback", "Config", "Arguments")):
            own = {key: each for key, each in vars(thing).items() if inspect.isfunction(each) and each.__doc__}
            own = {key: each for key, each in own.items() if key == "__call__" or not key.startswith("_")}
            parts += [part for key, each in own.items() for part in _described(f"{name}.{key}", each)]
    return "\n\n".join(parts) + "\n"


def _described(name, thing):
    """Its call, without the annotations, and its own docstring."""
    given = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
    arguments = inspect.Signature([each.replace(annotation=each.empty) for each in given])
    is_called = not (getattr(thing, "_is_protocol", False) or name in ("ModelConfig", "ScriptArguments"))
    call = textwrap.fill(f"{name}{arguments}", 110, subsequent_indent="    ")
    assert thing.__doc__ and not thing.__doc__.startswith(f"{name}("), f"{name} needs a docstring."
    return [f"```text\n{call}\n```"] * is_called + [_as_markdown(inspect.cleandoc(thing.__doc__))]


def _as_markdown(docstring):
    """The entries under `Args:` become a list."""
    listed = re.sub(r"^    (\w[\w, ]*):", r"- `\1`:", docstring.replace("Args:\n", "").strip(), flags=re.M)
    return re.sub(r"^ +", "  ", listed, flags=re.M)


def files():
    here, jobs = Path(__file__).parent / "reference", {job: help_of(job) for job in JOBS}
    pages = {"options": options_page, "combinations": combinations_page, "commands": commands_page, "api": api_page}
    return {here / f"{name}.md": page() for name, page in pages.items()} | {OPTIONS: json.dumps(jobs, indent=1) + "\n"}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
