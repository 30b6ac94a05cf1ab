"""Saving and resuming on machines that each have their own `output_dir`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType
from peft import PeftModel
from torch import Tensor, nn
from transformers import TrainingArguments

from ..core.distributed import full_tensor, gathered, local_rank, machines_share, note, together


def save_on_each_machine_if_apart(args: TrainingArguments, accelerator: Accelerator) -> None:
    """Turn `save_on_each_node` on where it is needed. All ranks must call this."""
    if machines_share(args.output_dir):
        return
    if accelerator.distributed_type == DistributedType.FSDP:
        note(
            "The machines do not share `output_dir`, and FSDP writes its state on the first alone. To resume, first "
            "copy their checkpoint folders into one another."
        )
    elif not args.save_on_each_node:
        note("The machines do not share `output_dir`, so each saves the model and its own part of a checkpoint.")
    args.save_on_each_node = True
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        config = accelerator.state.deepspeed_plugin.deepspeed_config
        config.setdefault("checkpoint", {})["use_node_local_storage"] = True


@contextmanager
def completed_for_deepspeed(checkpoint: Path) -> Iterator[None]:
    """Make one machine's part of a checkpoint look whole. All ranks must call this.

    DeepSpeed reads only a rank's own optimizer state, but refuses a checkpoint unless every rank's file exists. It also
    needs the file `latest`, which it writes on the first machine alone.
    """
    own = {path.relative_to(checkpoint) for path in checkpoint.glob("global_step*/*_optim_states.pt")}
    others = set(gathered(list(own))) - own
    stand_ins = [checkpoint / name for name in others] if local_rank() == 0 else []
    with together():
        for path in stand_ins:
            path.touch()
        if stand_ins:
            (checkpoint / "latest").write_text(stand_ins[0].parent.name)
    try:
        yield
        gathered([])  # A neighbour on this machine may still be looking for them.
    finally:
        for path in stand_ins:
            path.unlink()


def whole_state(model: nn.Module, keep: bool) -> dict[str, Tensor]:
    """A sharded model's state, in host memory on the ranks that `keep` it. All ranks must call this."""
    state, copies = {}, {}
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(model, PeftModel) and isinstance(value, nn.Parameter) and not value.requires_grad:
            continue
        if id(value) not in copies:  # Tied weights stay one tensor.
            whole = full_tensor(value)
            copies[id(value)] = whole.cpu() if keep else torch.empty(0)
        state[name] = copies[id(value)]
    return state
