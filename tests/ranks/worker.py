"""One rank: `worker.py LAYOUT ZOO FOLDER SCENARIO...`. Results are saved for the test to compare."""

import faulthandler
import os
import sys
from pathlib import Path

import torch
from accelerate import DistributedType, PartialState

from tests.ranks import scenarios


def allow_fsdp_on_cpu():
    """accelerate silently skips FSDP unless it believes that the ranks are GPUs."""

    def backend(self, *args, **kwargs):
        self.device = torch.device("cpu")
        return "gloo", DistributedType.MULTI_GPU

    PartialState._prepare_backend = backend


if __name__ == "__main__":
    layout, zoo, folder, *names = sys.argv[1:]
    if layout == "fsdp2":
        allow_fsdp_on_cpu()
        os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_RESHARD_AFTER_FORWARD": "true"}
        os.environ |= {"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP", "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT"}
    torch.distributed.init_process_group("gloo")
    for name in names:
        print(f"SCENARIO {name}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(300, exit=True)  # A hang fails the test, and shows where it was.
        result = getattr(scenarios, name)(scenarios.Setting(Path(zoo), Path(folder, name), layout))
        torch.save(result, Path(folder, f"{name}.{os.environ['RANK']}.pt"))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
