"""Refuses a resume that would not continue the run that saved the checkpoint."""

import json
from pathlib import Path

from peft import PeftModel
from torch import nn
from transformers import TrainingArguments

from ..core.distributed import gathered, world_size
from ..models.loading import adapters
from .integrity import missing_state

_PLAIN, _FSDP = "one process or DDP", "FSDP"
_OF_AN_ADAPTER = (
    "peft_type r lora_alpha use_rslora use_dora rank_pattern alpha_pattern target_modules modules_to_save".split()
)


def refusal(checkpoint: Path, why: str, fix: str) -> ValueError:
    return ValueError(
        f"This run cannot resume from {checkpoint}: {why}. {fix} Or leave out `resume_from_checkpoint`, and start a "
        f"new run in another `output_dir`, which can begin with those weights (`model_name_or_path: {checkpoint}`)."
    )


def layout_of(checkpoint: Path) -> str:
    """From its files on all machines. All ranks must call this."""
    names = set(gathered([path.name for pattern in ("*", "global_step*/*") for path in checkpoint.glob(pattern)]))
    if ranks := sum(name.endswith("_optim_states.pt") for name in names):
        return _zero(any(name.startswith("zero_pp_rank") and "model_states" in name for name in names), ranks)
    return _FSDP if any(name.startswith("pytorch_model_fsdp") for name in names) else _PLAIN


def _zero(is_stage_3: bool, ranks: int) -> str:
    return f"DeepSpeed {'ZeRO-3' if is_stage_3 else 'ZeRO-1 or ZeRO-2'} on {ranks} rank{'s' * (ranks > 1)}"


def refuse_another_layout(checkpoint: Path, saved: str, args: TrainingArguments, uses_fsdp: bool) -> None:
    """Each engine keeps the optimizer's state in a form of its own, and ZeRO's is also split by rank."""
    now, stage = _FSDP if uses_fsdp else _PLAIN, getattr(args.deepspeed_plugin, "zero_stage", None)
    if stage:
        now = _zero(stage == 3, world_size())
    if saved != now and stage != 0:
        raise refusal(checkpoint, f"it was saved under {saved}, and this run is under {now}", "Launch it as before.")


def refuse_without_optimizer(checkpoint: Path) -> None:
    if missing := missing_state(checkpoint):
        why = f"it lacks {missing}, so the optimizer or the schedule would start afresh"
        raise refusal(checkpoint, why, "Name a checkpoint that was saved without `save_only_model`.")


def refuse_another_adapter(checkpoint: Path, student: nn.Module) -> None:
    if not (isinstance(student, PeftModel) and (checkpoint / adapters.CONFIG).is_file()):
        return
    configs = json.loads((checkpoint / adapters.CONFIG).read_text()), student.active_peft_config.to_dict()
    for name in _OF_AN_ADAPTER:
        stored, now = (sorted(x) if isinstance(x := each.get(name), list | set) else x for each in configs)
        if (stored or None) != (now or None):
            why = f"its adapter has {'rank' if name == 'r' else f'`{name}`'} {stored}, and this run's has {now}"
            raise refusal(checkpoint, why, "Put that back as it was.")
