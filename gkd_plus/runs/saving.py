"""Exports the student."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from peft import PeftModel
from torch.distributed.fsdp import StateDictType

from ..core._compat import saving_on_any_rank, shadowed
from ..core.distributed import is_sharded, note, reshard, together
from ..models.replica import replica
from ..models.tying import merged
from .disk import naming_a_full_disk
from .machines import whole_state
from .publishing import Publishing


class StudentSaving(Publishing):
    """What is saved loads with plain transformers or PEFT, however the student was sharded."""

    def _save_beside_weights(self, place: Path) -> None:
        if isinstance(model := self.accelerator.unwrap_model(self.model), PeftModel):
            model.generation_config.to_json_file(place / "generation_config.json")

    def _save_student(self, folder: Path, _internal_call: bool) -> None:
        model, write = self.accelerator.unwrap_model(self.model), self.args.should_save
        reshard(model)
        # Trainer has turned the cache off.
        with shadowed(self.model.config, "use_cache", self._export is None or self._export.uses_cache):
            if self.args.save_on_each_node and is_sharded(model):
                # Trainer gathers the weights to rank 0 alone, and the other machines would save empty outlines.
                weights = whole_state(model, keep=write)
                with together():
                    if write:
                        self._save(str(folder), weights)
            else:
                with self._gathering_on_save(final=not _internal_call):
                    super()._save_student(folder, _internal_call)
            if not _internal_call and isinstance(model, PeftModel) and self._wants_merged(model, folder):
                self._save_merged(model, folder)

    def _wants_merged(self, model: PeftModel, folder: Path) -> bool:
        if self.args.save_merged_model is not None:
            return self.args.save_merged_model
        if self.args.quantization_aware:  # It was trained through the weights as they merge in this dtype.
            return True
        if self._export is None or not self._export.has_new_stop_token or model.active_peft_config.is_prompt_learning:
            return False
        note(f"An adapter cannot bring its new stop token along, so load the student from {folder / 'merged'}.")
        return True

    def _save_merged(self, model: PeftModel, folder: Path) -> None:
        whole = replica(model, writable=True)
        with together():
            if self.args.should_save:
                with saving_on_any_rank(whole), naming_a_full_disk(folder), self._writing_model(folder, "merged") as to:
                    merged(whole).save_pretrained(to)
                    self.processing_class.save_pretrained(to)

    def _gathering_on_save(self, final: bool) -> AbstractContextManager:
        """With some DeepSpeed and FSDP settings, Trainer's `save_model` writes shards or nothing at all."""
        if final and self.is_fsdp_enabled:
            return shadowed(self.accelerator.state.fsdp_plugin, "state_dict_type", StateDictType.FULL_STATE_DICT)
        if final and self.deepspeed is not None:
            return shadowed(self.deepspeed, "zero_gather_16bit_weights_on_model_save", lambda: True)
        return nullcontext()
