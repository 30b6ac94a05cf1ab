"""Which checkpoints can be resumed."""

import json
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import sort_checkpoints

from ..core.distributed import gathered

# What a checkpoint needs, and the names that it goes by under plain Trainer, FSDP and DeepSpeed.
_WEIGHTS = ("*model*.safetensors", "*model*.bin", "pytorch_model_fsdp*", "global_step*")
_TRAINING_STATE = {
    "optimizer.pt": ("optimizer*", "global_step*"),
    "scheduler.pt": ("scheduler.pt", "global_step*"),
    "rng_state.pth": ("rng_state*.pth",),
}


def checkpoints(folder: str | Path) -> list[Path]:
    """Newest first."""
    found = map(Path, reversed(sort_checkpoints(str(folder))))
    return [path for path in found if path.name.removeprefix("checkpoint-").isdigit()]  # Not a user's renamed copy.


def finished_step(checkpoint: Path) -> int | None:
    """None unless it was saved to the end. The trainer's state is the last thing that any rank writes."""
    try:
        return json.loads((checkpoint / TRAINER_STATE_NAME).read_text())["global_step"]
    except (OSError, ValueError, KeyError):
        return None


def damage(checkpoint: Path) -> str | None:
    """Why it cannot be loaded at all."""
    if finished_step(checkpoint) is None:
        return f"it has no readable {TRAINER_STATE_NAME}"
    for path in sorted(checkpoint.rglob("*")):
        if path.is_file() and not _is_intact(path):
            return f"{path.relative_to(checkpoint)} is cut short or damaged"
    for index in checkpoint.glob("*.index.json"):
        for name in sorted(set(json.loads(index.read_text())["weight_map"].values())):
            if not (checkpoint / name).is_file():
                return f"{name} is missing"
    return None if _has(checkpoint, _WEIGHTS) else "its weights are missing"


def missing_state(checkpoint: Path) -> list[str]:
    """What it lacks beside the weights."""
    return [name for name, patterns in _TRAINING_STATE.items() if not _has(checkpoint, patterns)]


def _has(checkpoint: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(checkpoint.glob(pattern)) for pattern in patterns)


def _is_intact(path: Path) -> bool:
    """Each of these formats shows a cut without being read whole."""
    try:
        if path.suffix == ".safetensors":
            safe_open(path, "pt")
        elif path.name.endswith(("config.json", ".index.json", "_run.json")):
            json.loads(path.read_bytes())
    except (SafetensorError, ValueError):
        return False
    return path.suffix not in (".pt", ".pth", ".bin") or zipfile.is_zipfile(path)


def checkpoint_to_resume(folder: str | Path) -> Path | None:
    """The last checkpoint that is whole on every machine, or else the last that has its weights on every one.

    None if no machine has any that loads. All ranks must call this.
    """
    found = gathered([{path.name: not missing_state(path) for path in checkpoints(folder) if damage(path) is None}])
    common = [name for name in found[0] if all(name in names for names in found)]
    if any(found) and not common:
        raise ValueError(
            f"No checkpoint in {folder} is whole on every machine. Copy the machines' checkpoint folders into one "
            "another, or leave `resume_from_checkpoint` out to start afresh."
        )
    whole = [name for name in common if all(names[name] for names in found)]
    return Path(folder, (whole or common)[0]) if common else None
