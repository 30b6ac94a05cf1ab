"""Exports the student."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from peft import PeftModel
from torch.distributed.fsdp import StateDictType

from .._compat import saving_on_any_rank, shadowed
from ..distributed import is_sharded, reshard, together
from ..models.replica import replica
from ..models.tying import merged
from .checkpoints import SafeCheckpoints
from .disk import naming_a_full_disk
from .machines import whole_state


class StudentSaving(SafeCheckpoints):
    """What is saved loads with plain transformers or PEFT, however the student was sharded."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = str(output_dir or self.args.output_dir)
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
