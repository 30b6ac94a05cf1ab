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
from . import trial
from .grounds import GROUNDS
from .methods import METHODS
from .models import CACHE
from .tables import FILE, Run, chosen_setting, kept, tables

TUNING_SEED = 100


def _start_worker() -> None:
    torch.set_num_threads(1)
    CACHE.mkdir(parents=True, exist_ok=True)
    log = os.open(CACHE / "log.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())


def _prepare(task: str, model: str) -> None:
    GROUNDS[task].model(model)


def _done(job: Run) -> Run:
    ground, name, split, seed = GROUNDS[job["task"]], job["method"], job["split"], job["seed"]
    if (method := METHODS[job["task"]].get(name)) is None:
        return job | {"curve": [[0.0, round(ground.score(trial.untrained(ground, name), split, seed), 4)]]}
    return job | trial.run(ground, method, job["setting"], split, seed) | {"hardware": hardware()}


def _run_missing(pool: Executor, jobs: list[Run]) -> None:
    known = kept()
    missing = [job for job in jobs if not any(job.items() <= run.items() for run in known)]
    for run in pool.map(_done, missing):
        with FILE.open("a") as file:
            file.write(json.dumps(run) + "\n")
        print(*(run[key] for key in ("task", "method", "split", "seed", "setting", "curve")), flush=True)


def _job(task: str, method: str, setting: dict[str, Any], split: str, seed: int) -> Run:
    return {"task": task, "method": method, "setting": setting, "split": split, "seed": seed}


def _run_task(pool: Executor, task: str, names: list[str]) -> None:
    """The methods take turns within a seed, so that a machine whose speed drifts favours none."""
    ground, methods = GROUNDS[task], {name: METHODS[task][name] for name in names}
    models = ["teacher", *sorted({"base", *(method.student for method in methods.values())})]
    list(pool.map(_prepare, [task] * len(models), models))
    jobs = [_job(task, name, {}, "test", seed) for name in models for seed in ground.prompt_seeds]
    for name, method in methods.items():
        if len(method.settings) > 1:
            jobs += [_job(method.tuned_on or task, name, each, "validation", TUNING_SEED) for each in method.settings]
    _run_missing(pool, jobs)
    chosen = {name: chosen_setting(task, name) for name in methods}
    _run_missing(pool, [_job(task, name, chosen[name], "test", seed) for seed in ground.seeds for name in methods])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every_method = sorted({name for methods in METHODS.values() for name in methods})
    parser.add_argument("--tasks", nargs="+", choices=GROUNDS, default=list(GROUNDS))
    parser.add_argument("--methods", nargs="+", choices=every_method, default=every_method)
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, each of which needs a core to itself")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn"), _start_worker) as pool:
        for task in args.tasks:
            _run_task(pool, task, [name for name in METHODS[task] if name in args.methods])
    print(tables())


if __name__ == "__main__":
    main()
