"""Scenarios about what a run lets go of."""

import gc
import weakref

from transformers import TrainerCallback


def the_weights_that_fsdp_replaces_are_freed(at):
    kept = []

    class Looks(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            gc.collect()
            in_use = {id(parameter) for parameter in model.parameters()}
            kept.append([name for name, each in loaded.items() if each() is not None and id(each()) not in in_use])

    trainer = at.gkd(trainer={"callbacks": [Looks()]})
    loaded = {name: weakref.ref(parameter) for name, parameter in trainer.model.named_parameters()}
    trainer.train()
    assert kept and not any(kept), kept
    return {}
