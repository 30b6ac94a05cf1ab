"""The model card of an exported student."""

import re
from pathlib import Path

import yaml

from .results import Run

_TAG = "generated_from_trainer"
_GENERATED = (_TAG.encode(), b"library_name: peft")


def may_write_card(folder: Path) -> bool:
    """False if the folder has a README.md of the user's own."""
    card = folder / "README.md"
    return not card.exists() or any(mark in card.read_bytes() for mark in _GENERATED)


def write_card(folder: Path, run: Run) -> None:
    student = run.models["student"]
    is_adapter = (folder / "adapter_config.json").exists()
    metadata = {"library_name": "peft" if is_adapter else "transformers", "tags": [_TAG, "gkd_plus"]}
    if student and not Path(student).exists():  # The hub accepts only its own ids here.
        metadata["base_model"] = student
    lines = ["---", yaml.safe_dump(metadata).strip(), "---", "", f"# {_text(run.name)}", "", _text(run.description)]
    if run.columns:
        titles = [column.role.capitalize() for column in run.columns]
        lines += ["", f"Means over {len(run.columns[0].rows):,} evaluation prompts, with 95% intervals:", ""]
        lines += [f"| | {' | '.join(titles)} |", "|---" * (len(titles) + 1) + "|"]
        for name, scores in run.table.items():
            lines.append(f"| {_text(name)} | {' | '.join(str(score or '') for score in scores)} |")
    lines += ["", f"It was trained with gkd_plus, and loads with {'PEFT' if is_adapter else 'transformers'}.", ""]
    (folder / "README.md").write_text("\n".join(lines), encoding="utf-8")


def _text(text: str) -> str:
    """A name that Markdown shows as it is."""
    return re.sub(r"([\\`*\[\]<>|]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))
