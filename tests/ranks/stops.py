"""Scenarios in which one rank has a reason to stop."""

import os
import signal

import pytest
from torch.testing import assert_close

from gkd_plus.core.distributed import rank, world_size
from tests.defaults.test_stops import At, poison
from tests.ranks.setting import Setting
from tests.tiny import weights


def stops_on_one_rank(at):
    def build(output, action=None):
        callbacks = [At(2, action)] if action and rank() == world_size() - 1 else []
        options = {"max_steps": 3, "optim": "adamw_torch", "learning_rate": 0.01, "gradient_accumulation_steps": 2}
        parts = at.lora(lora_dropout=0.1) | {"callbacks": callbacks}
        return Setting(at.zoo, at.folder / output, at.layout).gkd(trainer=parts, disable_dropout=False, **options)

    whole = build("whole")
    whole.train()
    stops = (lambda model: os.kill(os.getpid(), signal.SIGTERM), SystemExit, 2), (poison, FloatingPointError, 1)
    for action, error, saved in stops:
        with pytest.raises(error):
            build(error.__name__, action).train()
        resumed = build(error.__name__)
        resumed.train(resume_from_checkpoint=str(at.folder / error.__name__ / f"checkpoint-{saved}"))
        assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)
    if at.layout == "zero3":
        with pytest.raises(ValueError, match="saved under DeepSpeed ZeRO-.* on 2 ranks, and this run is under"):
            Setting(at.zoo, at.folder / "whole", "zero2").gkd().train(str(at.folder / "SystemExit/checkpoint-2"))
    return {}
