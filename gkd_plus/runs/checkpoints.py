"""Checkpoints that survive a kill. They are Trainer's own, plus any hidden-state projections."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import TrainOutput, sort_checkpoints

from .._compat import saving_on_any_rank
from ..distributed import gathered, note, reshard, together
from ..models.projections import PREFIX, load_projections, save_projections
from .machines import completed_for_deepspeed, save_on_each_machine_if_apart


def _is_whole(checkpoint: Path) -> bool:
    """`SafeCheckpoints` makes the trainer's state the last thing that any rank writes."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_text())
    except (OSError, ValueError):
        return False
    return True


def checkpoints(folder: str | Path) -> list[Path]:
    """Newest first."""
    found = map(Path, reversed(sort_checkpoints(str(folder))))
    return [path for path in found if path.name.removeprefix("checkpoint-").isdigit()]  # Not a user's renamed copy.


def last_whole_checkpoint(folder: str | Path) -> Path | None:
    return next(filter(_is_whole, checkpoints(folder)), None)


def checkpoint_to_resume(folder: str | Path) -> Path | None:
    """The last checkpoint that is whole on every machine, or None if there is none on any. All ranks must call this."""
    found = gathered([[path.name for path in checkpoints(folder) if _is_whole(path)]])
    common = [name for name in found[0] if all(name in names for names in found)]
    if any(found) and not common:
        raise ValueError(
            f"No checkpoint in {folder} is whole on every machine. Copy the machines' checkpoint folders into one "
            "another, or leave `resume_from_checkpoint` out to start afresh."
        )
    return Path(folder, common[0]) if common else None


class SafeCheckpoints(Trainer):
    """It goes before another `Trainer` in a class's bases."""

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        save_on_each_machine_if_apart(self.args, self.accelerator)
        checkpoint = self._resolve_checkpoint(resume_from_checkpoint)
        if resume_from_checkpoint is True:
            with together():
                self._set_aside_broken_checkpoints()
        return super().train(checkpoint, *args, **kwargs)

    def _resolve_checkpoint(self, wanted: str | bool | None) -> str | None:
        if not wanted:
            return None
        found = checkpoint_to_resume(self.args.output_dir) if wanted is True else Path(wanted)
        with together():
            if found is None or not _is_whole(found):
                raise ValueError(
                    f"There is no whole checkpoint at {found or self.args.output_dir}. `resume_from_checkpoint=True` "
                    "takes the last whole one in `output_dir`, if there is any. Leave the option out to start afresh."
                )
        return str(found)

    def _prepare_for_training(
        self, max_steps: int, loader: DataLoader, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, DataLoader]:
        apart = resume_from_checkpoint and self.is_deepspeed_enabled and self.args.save_on_each_node
        with completed_for_deepspeed(Path(str(resume_from_checkpoint))) if apart else nullcontext():
            return super()._prepare_for_training(max_steps, loader, resume_from_checkpoint)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        with saving_on_any_rank(self.model):
            super()._save(output_dir, state_dict)

    def _set_aside_broken_checkpoints(self) -> None:
        """Otherwise `save_total_limit` could keep a broken one in place of a whole one."""
        for path in checkpoints(self.args.output_dir) if self.args.should_save else ():
            if not _is_whole(path):
                aside = path.with_name(f"unfinished-{path.name}")
                note(f"{path} was not saved to the end. It is now {aside.name}, and can be deleted.")
                shutil.rmtree(aside, ignore_errors=True)
                path.rename(aside)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        with together():
            if self.args.should_save:  # In case an earlier run's checkpoint is being overwritten.
                (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
        reshard(self.model)
        save_projections(self.accelerator.unwrap_model(self.model), str(folder), self.args.should_save)
        super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        # This is each rank's last write. Rank 0 goes on to the state and to deleting old checkpoints, so it waits here.
        with together():
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: nn.Module) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, *args)
        if not self.is_fsdp_enabled:
            load_projections(self.model, resume_from_checkpoint)

    def _issue_warnings_after_load(self, result: Any) -> None:
        missing = [key for key in result.missing_keys if not key.startswith(PREFIX)]  # Those have their own file.
        super()._issue_warnings_after_load(result._replace(missing_keys=missing))
