"""The model card of an exported student. It shows no row and no local path."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from ..output.folder import RunFolder
from .results import Run

CARD, _TAG = "README.md", "generated_from_trainer"
_GENERATED = (_TAG.encode(), b"library_name: peft")
_LIBRARIES = {"modules.json": "sentence-transformers", "adapter_config.json": "peft", "config.json": "transformers"}
# By the names under which TRL's and transformers' trainers take them.
_METADATA = dict.fromkeys(("dataset", "dataset_name", "dataset_tags"), "datasets")
_METADATA |= {"finetuned_from": "base_model", "tasks": "pipeline_tag"}


def may_write_card(folder: Path) -> bool:
    """False if the folder has a README.md of the user's own."""
    card = folder / CARD
    return not card.exists() or any(mark in card.read_bytes() for mark in _GENERATED)


def write_cards(folder: RunFolder, run: Run, fields: Mapping[str, Any]) -> None:
    """For the saved student, and for any merged one."""
    with folder.writing() as place:
        for inside in ("", "merged"):
            if (folder.path / inside).is_dir() and may_write_card(folder.path / inside):
                (place / inside).mkdir(exist_ok=True)
                (place / inside / CARD).write_bytes(card_text(folder.path / inside, run, fields).encode())


def card_text(folder: Path, run: Run, fields: Mapping[str, Any]) -> str:
    """For the model in `folder`. `fields` are the arguments of `create_model_card`."""
    library = next((name for file, name in _LIBRARIES.items() if (folder / file).exists()), None)
    student, teacher = run.models["student"], run.models["teacher"]
    metadata = {"library_name": library, "base_model": student}
    metadata |= {_METADATA.get(name, name): value for name, value in fields.items()}
    tags, title = metadata.pop("tags", []), metadata.pop("model_name", run.name)
    metadata = {name: value for name, value in metadata.items() if value}
    metadata = {name: x for name, x in metadata.items() if name not in ("base_model", "datasets") or not _is_local(x)}
    metadata["tags"] = [_TAG, "gkd_plus", *([tags] if isinstance(tags, str) else tags)]
    names = {"student": _public(student), "teacher": teacher and " and ".join(map(_public, teacher.split(" and ")))}
    description = replace(run, models=run.models | names).description
    lines = ["---", yaml.safe_dump(metadata).strip(), "---", "", f"# {_text(title)}", "", _text(description)]
    if run.columns:
        titles = [column.role.capitalize() for column in run.columns]
        lines += ["", f"Means over {len(run.columns[0].rows):,} evaluation prompts, with 95% intervals:", ""]
        lines += [f"| | {' | '.join(titles)} |", "|---" * (len(titles) + 1) + "|"]
        for name, scores in run.table.items():
            lines.append(f"| {_text(name)} | {' | '.join(str(score or '') for score in scores)} |")
    if "'fixed_" in run.models.get("settings", {}).get("`dataset_columns`", ""):
        lines += [
            "",
            "Its prompts had fixed text, from the recipe's `dataset_columns`. Give it the same when you serve it.",
        ]
    loading = f", and loads with {'PEFT' if library == 'peft' else library}" if library else ""
    return "\n".join([*lines, "", f"It was trained with gkd_plus{loading}.", ""])


def _is_local(name: object) -> bool:
    """Whether it is anything but an id on the Hub."""
    return isinstance(name, str) and (not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or Path(name).exists())


def _public(name: str) -> str:
    return Path(name).name if _is_local(name) else name


def _text(text: str) -> str:
    """A name that Markdown shows as it is."""
    return re.sub(r"([\\`*\[\]<>|]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))
