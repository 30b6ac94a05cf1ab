"""What the benchmarks share: fresh processes, alternation, medians and peak memory."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
RESULTS = Path(__file__).parent / "results"


def hardware() -> str:
    if CUDA:
        return torch.cuda.get_device_name()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = f"{model[1] if model else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{name}, {torch.get_num_threads()} threads, no GPU"


def memory(field: str) -> float:
    """A field of this process's status in MiB, such as VmRSS (now) or VmHWM (peak). Linux only."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


@contextmanager
def measured() -> Iterator[dict[str, Any]]:
    """Fills in `seconds`, `peak_mib` and `extra_mib`: allocated memory on a GPU, resident memory on a CPU."""
    result: dict[str, Any] = {}
    if CUDA:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    before, start = torch.cuda.memory_allocated() / 2**20 if CUDA else memory("VmRSS"), time.perf_counter()
    yield result
    if CUDA:
        torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated() / 2**20 if CUDA else memory("VmHWM")
    result |= {"seconds": time.perf_counter() - start, "peak_mib": peak, "extra_mib": peak - before}


def report(result: dict[str, Any]) -> None:
    print("\nRESULT " + json.dumps(result), flush=True)


def one_gpu() -> None:
    """Start later processes on the first visible GPU alone, since a trainer that sees several refuses to run."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]


def run(command: list[str]) -> list[dict[str, Any]]:
    """What a fresh Python process, or each of the ranks that it starts, reports."""
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} ended with {done.returncode}:\n{done.stderr[-4000:]}")
    return reported(done.stdout)


def reported(output: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in re.findall(r"RESULT (\{.*\})", output)]


def run_ranks(ranks: int, command: list[str]) -> list[dict[str, Any]]:
    return run(["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", "--master_addr=127.0.0.1", *command])


def medians(cases: list[str], repeats: int) -> dict[str, dict[str, Any]]:
    """Run this script again with `--case`, each case in turn, `repeats` times over."""
    runs: dict[str, list[dict[str, Any]]] = {case: [] for case in cases}
    for _ in range(repeats):
        for case in cases:
            runs[case] += run([*sys.argv, "--case", case])
            print(case, runs[case][-1], flush=True)
    return {
        case: {key: statistics.median(r[key] for r in results) for key in results[0]}
        | {"all_seconds": [round(r["seconds"], 2) for r in results]}
        for case, results in runs.items()
    }


def check_agreement(losses: dict[str, float], tolerance: float) -> None:
    if max(losses.values()) - min(losses.values()) > tolerance * max(losses.values()):
        raise AssertionError(f"The losses disagree: {losses}")


def save(name: str, results: dict[str, Any]) -> None:
    RESULTS.mkdir(exist_ok=True)
    text = json.dumps({"hardware": hardware(), "results": results}, indent=1)
    (RESULTS / f"{name}.json").write_text(text + "\n")
    print(text)
