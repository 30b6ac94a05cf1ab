"""Exports the student."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch.distributed.fsdp import StateDictType

from .._compat import saving_on_any_rank, shadowed
from ..distributed import is_sharded, reshard, together
from ..models.replica import replica
from ..models.tying import merged
from ..report.card import may_write_card, write_card
from ..report.results import Run, read_run
from ..report.stored import write_models
from .checkpoints import SafeCheckpoints
from .disk import naming_a_full_disk
from .machines import whole_state


@dataclass(frozen=True)
class Export:
    """What an exported student says about itself."""

    student: str
    teacher: str | None = None
    metrics: list[str] = field(default_factory=list)
    uses_cache: bool = True


class StudentSaving(SafeCheckpoints):
    """What is saved loads with plain transformers or PEFT, however the student was sharded."""

    _export: Export | None = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        export = self._export or Export(self.model.config.name_or_path)
        with_card = [path for path in (folder, folder / "merged") if may_write_card(path)]
        users_own = None if folder in with_card else (folder / "README.md").read_bytes()
        with shadowed(self.model.config, "use_cache", export.uses_cache):  # Trainer has turned it off.
            self._save_student(str(folder), _internal_call)
        with together():
            if self.args.should_save and users_own is not None:  # PEFT has edited it.
                (folder / "README.md").write_bytes(users_own)
            if self.args.should_save and not _internal_call:
                self._describe(export, with_card)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL calls this at every checkpoint."""
        if may_write_card(Path(self.args.output_dir)):
            super().create_model_card(*args, **kwargs)

    def _describe(self, export: Export, folders: list[Path]) -> None:
        """Names the models and the saved step in the run's folder, and writes a card for each model in `folders`."""
        run, state = Path(self.args.output_dir), self.state
        is_best = self.args.load_best_model_at_end and state.best_model_checkpoint and not self.is_in_train
        step = state.best_global_step if is_best else state.global_step
        described = {
            "student": export.student,
            "teacher": export.teacher,
            "saved_step": step,
            "metrics": export.metrics,
        }
        if self._run_folder.claimed or self._finished_already:  # Otherwise what is in the folder is another run's.
            write_models(run, described)
            results = read_run(run, state.log_history)
        else:
            results = Run(run.resolve().name, state.log_history, described, [])
        for folder in filter(Path.is_dir, folders):
            write_card(folder, results)

    def _save_student(self, folder: str, _internal_call: bool) -> None:
        model, write = self.accelerator.unwrap_model(self.model), self.args.should_save
        reshard(model)
        if self.args.save_on_each_node and is_sharded(model):
            # Trainer gathers the weights to rank 0 alone, and the other machines would save their empty outlines.
            weights = whole_state(model, keep=write)
            with together():
                if write:
                    self._save(folder, weights)
            if self.args.push_to_hub and not _internal_call:
                self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        else:
            with self._gathering_on_save(final=not _internal_call):
                super().save_model(folder, _internal_call)
        if isinstance(model, PeftModel) and write and Path(folder).is_dir():
            model.generation_config.to_json_file(Path(folder, "generation_config.json"))
        if not _internal_call and self.args.save_merged_model and isinstance(model, PeftModel):
            whole = replica(model, writable=True)
            with together():
                if write:
                    with saving_on_any_rank(whole), naming_a_full_disk(folder):
                        merged(whole).save_pretrained(Path(folder, "merged"))
                    self.processing_class.save_pretrained(Path(folder, "merged"))
        self.accelerator.wait_for_everyone()

    def _gathering_on_save(self, final: bool) -> AbstractContextManager:
        """With some DeepSpeed and FSDP settings, Trainer's `save_model` writes shards or nothing at all."""
        if final and self.is_fsdp_enabled:
            return shadowed(self.accelerator.state.fsdp_plugin, "state_dict_type", StateDictType.FULL_STATE_DICT)
        if final and self.deepspeed is not None:
            return shadowed(self.deepspeed, "zero_gather_16bit_weights_on_model_save", lambda: True)
        return nullcontext()
