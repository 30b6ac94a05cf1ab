"""One rank: `worker.py LAYOUT ZOO FOLDER SCENARIO...`. Results are saved for the test to compare."""

import faulthandler
import gc
import os
import sys
from pathlib import Path

import torch

from tests.ranks import scenarios
from tests.ranks.fsdp import use_fsdp2

if __name__ == "__main__":
    layout, zoo, folder, *names = sys.argv[1:]
    if layout == "fsdp2":
        use_fsdp2()
    torch.distributed.init_process_group("gloo")
    gc.freeze()  # As in conftest.py.
    for name in names:
        print(f"SCENARIO {name}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(300, exit=True)  # A hang fails the test, and shows where it was.
        result = getattr(scenarios, name)(scenarios.Setting(Path(zoo), Path(folder, name), layout))
        torch.save(result, Path(folder, f"{name}.{os.environ['RANK']}.pt"))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
