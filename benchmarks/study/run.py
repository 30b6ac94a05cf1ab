"""Runs what `benchmarks/results/study.jsonl` lacks, and prints the tables. To repeat a run, remove its line there."""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

import torch

from ..harness import hardware
from . import scoring, trial
from .methods import METHODS
from .models import CACHE, KINDS, folder_of
from .tables import FILE, SEEDS, Run, chosen_setting, kept, tables
from .tasks import TASKS

TUNING_SEED = 100


def _start_worker() -> None:
    torch.set_num_threads(1)
    CACHE.mkdir(parents=True, exist_ok=True)
    log = os.open(CACHE / "log.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())


def _done(job: Run) -> Run:
    task, name = TASKS[job["task"]], job["method"]
    if name in KINDS:
        score = scoring.score(*trial.loaded(task, name), task, job["split"], job["seed"])
        return job | {"curve": [[0.0, round(score, 4)]]}
    return job | trial.run(task, METHODS[name], job["setting"], job["split"], job["seed"]) | {"hardware": hardware()}


def _run_missing(pool: Executor, jobs: list[Run]) -> None:
    known = kept()
    missing = [job for job in jobs if not any(job.items() <= run.items() for run in known)]
    for run in pool.map(_done, missing):
        with FILE.open("a") as file:
            file.write(json.dumps(run) + "\n")
        print(*(run[key] for key in ("task", "method", "split", "seed", "setting", "curve")), flush=True)


def _job(task: str, method: str, setting: dict[str, Any], split: str, seed: int) -> Run:
    return {"task": task, "method": method, "setting": setting, "split": split, "seed": seed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, each of which needs a core to itself")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn"), _start_worker) as pool:
        untrained = [(task, name) for name in KINDS for task in args.tasks]
        list(pool.map(folder_of, [TASKS[task] for task, _ in untrained], [name for _, name in untrained]))
        _run_missing(pool, [_job(task, name, {}, "test", seed) for task, name in untrained for seed in SEEDS])
        cells = [(task, name) for name in args.methods for task in args.tasks if task in METHODS[name].tasks]
        settings = [(task, name, each) for task, name in cells for each in METHODS[name].settings]
        _run_missing(pool, [_job(*each, "validation", TUNING_SEED) for each in settings])
        _run_missing(pool, [_job(*cell, chosen_setting(*cell), "test", seed) for cell in cells for seed in SEEDS])
    print(tables())


if __name__ == "__main__":
    main()
