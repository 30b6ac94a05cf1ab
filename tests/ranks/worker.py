"""`worker.py LAYOUT RANKS ZOO FOLDER SCENARIO...`. Results are saved for the test to compare.

The ranks are forked once the libraries are imported, which takes longer than most scenarios do.
"""

import faulthandler
import gc
import os
import sys
import time
from pathlib import Path

import torch

from tests.ranks import scenarios
from tests.ranks.fsdp import use_fsdp2
from tests.ranks.launch import free_port


def run_rank(rank, layout, zoo, folder, names):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    if layout == "fsdp2":
        use_fsdp2()
    torch.distributed.init_process_group("gloo")
    for name in names:
        print(f"SCENARIO {name}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(600, exit=True)  # A hang fails the test, and shows where it was.
        start = time.monotonic()
        result = scenarios.named(name)(scenarios.Setting(Path(zoo), Path(folder, name), layout))
        torch.save(result, Path(folder, f"{name}.{rank}.pt"))
        Path(folder, f"{name}.seconds").write_text(f"{time.monotonic() - start:.1f}\n")  # For choosing what is slow.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    layout, ranks, zoo, folder, *names = sys.argv[1:]
    os.environ |= {
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    if layout.startswith("zero"):
        import deepspeed  # noqa: F401
    gc.freeze()  # As in conftest.py.
    torch.multiprocessing.start_processes(run_rank, (layout, zoo, folder, names), int(ranks), start_method="fork")
