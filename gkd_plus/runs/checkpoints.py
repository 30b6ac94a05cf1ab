"""Checkpoints that survive a kill. They are Trainer's own, plus any projections, averaged teacher and rollout."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer
from transformers.trainer_utils import TrainOutput

from ..core._compat import saving_on_any_rank, shadowed
from ..core.distributed import any_rank, full_shape, main_first, note, on_first_rank, reshard, together
from ..models.projections import PREFIX, load_projections, save_projections
from ..output.folder import RunFolder
from ..output.lock import locked
from . import resuming
from .disk import naming_a_full_disk, refuse_unless_writable
from .integrity import checkpoint_to_resume, checkpoints, damage, finished_step, missing_state
from .machines import completed_for_deepspeed, save_on_each_machine_if_apart
from .record import base_settings, compare_with_record, rules_of_checkpoint, run_settings, write_record


class SafeCheckpoints(Trainer):
    """It goes before another `Trainer` in a class's bases."""

    _read_from: Sequence[str] = ()  # The names of the models that the run has loaded.
    _folder: RunFolder | None = None
    _trial: object = None  # Trainer sets it, in a search for hyperparameters.
    _finished_already = _save_has_failed = False
    _loading: str | None = None  # The checkpoint that is being resumed from.

    @property
    def _owns_folder(self) -> bool:
        return self.run_folder.claimed or self._finished_already

    @property
    def run_folder(self) -> RunFolder:
        if self._folder is None or self._folder.path != Path(self.args.output_dir):
            self._folder = RunFolder(Path(self.args.output_dir))
        return self._folder

    @cached_property
    def _run_settings(self) -> dict[str, str]:
        return run_settings(self.args, self.train_dataset) | base_settings(self.model) | self._teacher_settings()

    def _teacher_settings(self) -> dict[str, str]:
        return {}

    def _save_parts(self, checkpoint: Path) -> None:
        pass

    def _load_parts(self, checkpoint: Path) -> None:
        pass

    def _follow_data_rules(self, rules: int) -> None:
        self.args.follow_data_rules(rules)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        save_on_each_machine_if_apart(self.args, self.accelerator)
        with together():
            if self.args.should_save:
                # No variable may hold the parameters: it would keep them whole after FSDP has sharded them.
                size = sum(full_shape(p).numel() * p.element_size() for p in self.model.parameters() if p.requires_grad)
                refuse_unless_writable(Path(self.args.output_dir), size)
        with on_first_rank(locked(Path(self.args.output_dir), "output_dir")):
            return super().train(self._checked_checkpoint(resume_from_checkpoint), *args, **kwargs)

    def _checked_checkpoint(self, wanted: str | bool | None) -> str | None:
        checkpoint = self._resolve_checkpoint(wanted)
        if checkpoint:
            self._follow_data_rules(rules_of_checkpoint(Path(checkpoint)))
        self.__dict__.pop("_run_settings", None)
        with together():
            if self.args.should_save:  # Now, before a callback has scheduled any option.
                settings = self._run_settings
                if checkpoint:
                    compare_with_record(Path(checkpoint), self.args, settings)
        return checkpoint

    def _resolve_checkpoint(self, wanted: str | bool | None) -> str | None:
        if not wanted:
            return None
        found = checkpoint_to_resume(self.args.output_dir) if wanted is True else Path(wanted)
        with together():
            if wanted is True and self.args.should_save:
                self._name_skipped_checkpoints(found)
            reason = "there is none" if found is None else damage(found)
            if found is None or reason:
                raise ValueError(
                    f"There is no whole checkpoint at {found or self.args.output_dir}: {reason}. "
                    "`resume_from_checkpoint=True` takes the last whole one in `output_dir`, if there is any. "
                    "Leave the option out to start afresh."
                )
        layout = resuming.layout_of(found)
        with together():
            resuming.refuse_without_optimizer(found)
            resuming.refuse_another_layout(found, layout, self.args, self.is_fsdp_enabled)
            resuming.refuse_another_adapter(found, self.model)
        return str(found)

    def _name_skipped_checkpoints(self, chosen: Path | None) -> None:
        """One that was never finished is renamed, or `save_total_limit` could keep it in place of a whole one."""
        skipping = True
        for path in checkpoints(self.args.output_dir):
            skipping &= path != chosen
            if finished_step(path) is None:
                aside = path
                while aside.exists():
                    aside = aside.with_name(f"unfinished-{aside.name}")
                note(f"{path} was not saved to the end. It is now {aside.name}, and can be deleted.")
                path.rename(aside)
            elif skipping:
                lacks = f"it lacks {missing_state(path)}" if missing_state(path) else "another machine lacks it"
                note(f"{path} is skipped, since {damage(path) or lacks}.")

    def _prepare_for_training(
        self, max_steps: int, loader: DataLoader, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, DataLoader]:
        checkpoint = Path(resume_from_checkpoint) if resume_from_checkpoint else None
        apart = checkpoint is not None and self.is_deepspeed_enabled and self.args.save_on_each_node
        with completed_for_deepspeed(checkpoint) if apart and checkpoint else nullcontext():
            prepared = super()._prepare_for_training(max_steps, loader, resume_from_checkpoint)
        if checkpoint is not None:
            self._load_parts(checkpoint)
        step = None if checkpoint is None else finished_step(checkpoint)
        self._finished_already = step is not None and step >= max_steps
        if self._finished_already:
            note(f"{checkpoint} has made all {max_steps:,} steps, so there is nothing left to train.")
        main_first(lambda: self._claim_folder(checkpoint, step) if self.args.should_save else None)
        return prepared

    def _claim_folder(self, checkpoint: Path | None, step: int | None) -> None:
        folder = self.run_folder
        resumes_here = checkpoint is not None and checkpoint.resolve().parent == folder.path.resolve()
        if resumes_here and self._finished_already:
            return folder.go_on()
        names = [
            *self._read_from,
            getattr(self.model, "name_or_path", None),
            getattr(self.args, "chat_template_path", None),
        ]
        folder.claim(step if resumes_here else None, [Path(name) for name in names if name])

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._finished_already:  # Trainer looks at the count of steps only after it has made one.
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        with saving_on_any_rank(self.model), naming_a_full_disk(output_dir or self.args.output_dir):
            super()._save(output_dir, state_dict)

    def save_state(self) -> None:
        self._write_to_folder(super().save_state)

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        self._write_to_folder(partial(super().save_metrics, split, metrics, combined), "all_results.json")

    def _write_to_folder(self, write: Callable[[], None], *extended: str) -> None:
        """For a method of Trainer's that writes to `output_dir`, and may add to the files that are `extended`."""
        if self.is_world_process_zero():
            folder = self.run_folder
            with folder.writing() as place, shadowed(self.args, "output_dir", str(place)):
                for name in extended:
                    if (folder.path / name).exists():
                        shutil.copy(folder.path / name, place)
                write()

    def _determine_best_metric(self, *args: Any, **kwargs: Any) -> bool:
        is_best: bool = super()._determine_best_metric(*args, **kwargs)
        # Trainer would remember this score without its weights, and no later checkpoint could beat it.
        self.control.should_save |= is_best and self.args.load_best_model_at_end
        return is_best

    def _checkpoint_folder(self, trial: object) -> Path:
        return Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")

    def _has_whole_checkpoint(self) -> bool:
        """Of this step. All ranks must call this."""
        folder = self._checkpoint_folder(self._trial)
        return not any_rank(self.args.should_save and bool(finished_step(folder) is None or missing_state(folder)))

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        folder, self._save_has_failed = self._checkpoint_folder(trial), True
        with naming_a_full_disk(folder):
            if any_rank(self.args.should_save and finished_step(folder) is None):
                with together():
                    if self.args.should_save:
                        write_record(folder, self._run_settings, self.args.data_rules)
                reshard(self.model)
                save_projections(self.accelerator.unwrap_model(self.model), str(folder), self.args.should_save)
                self._save_parts(folder)
                super()._save_checkpoint(model, trial)
            else:
                self._complete_checkpoint(model, trial)
        self._save_has_failed = False

    def _complete_checkpoint(self, model: nn.Module, trial: object) -> None:
        """A step may be saved twice, as after its evaluation. A kill must not harm what is there already."""

        def save_state_at_once(path: str) -> None:
            type(self.state).save_to_json(self.state, f"{path}.partial")
            Path(f"{path}.partial").replace(path)

        with (
            shadowed(self.args, "save_only_model", self._has_whole_checkpoint() or self.args.save_only_model),
            shadowed(self.args, "push_to_hub", False),
            shadowed(self, "save_model", lambda *args, **kwargs: None),
            shadowed(self.state, "save_to_json", save_state_at_once),
        ):
            super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        # This is each rank's last write. Rank 0 goes on to the state and to deleting old checkpoints, so it waits here.
        with together():
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: nn.Module) -> None:
        with shadowed(self, "_loading", resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args)
        if not self.is_fsdp_enabled:
            load_projections(self.model, resume_from_checkpoint)

    def _issue_warnings_after_load(self, result: Any) -> None:
        if result.missing_keys and result.unexpected_keys and isinstance(self.model, PreTrainedModel):
            # Some models, such as Gemma 3, are saved under older names, which Trainer does not translate back.
            folder = self._loading or self.state.best_model_checkpoint
            saved = type(self.model).from_pretrained(folder, dtype=self.model.dtype)
            result = self.model.load_state_dict(saved.state_dict(), strict=False)
        missing = [key for key in result.missing_keys if not key.startswith(PREFIX)]  # Those have their own file.
        super()._issue_warnings_after_load(result._replace(missing_keys=missing))
