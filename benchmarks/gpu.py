"""The targets for a GPU, in one command that needs no network: steps beside TRL's, and the time of a decoded token.

The models are random, in the shapes of Qwen2.5-0.5B and -1.5B. Without a GPU they are small, and nothing is saved.
"""

import argparse
import gc
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import shapes
import step
import torch
from harness import CUDA, DEVICE, check_agreement, hardware, measured, one_gpu, report, reported, save

ROWS, DECODED_ROWS, NEW_TOKENS = 16, 64, 128 if CUDA else 16
SECONDS = 465  # For everything. What has not finished by then is reported as not measured.
OURS = {"micro_batch_tokens": "auto", "fixed_shape_decoding": True}
PATHS = ("fixed_shapes", "one_call")
LIGER, COMPILED = {"use_liger_kernel": True}, {"torch_compile": True}


def a_step(case: str, folder: Path, batch: int = ROWS, opening: int = 0, **options: object) -> dict[str, Any]:
    settings = {"batch": batch, "accumulation": ROWS // batch, "steps": 4 if CUDA else 2, "new_tokens": NEW_TOKENS}
    settings |= {"student": str(folder / "student"), "teacher": str(folder / "teacher"), "opening": opening}
    args = argparse.Namespace(case=case, data=None, options=json.dumps(options), **settings)
    return step.run_case(args, str(folder / "run"))


def unshared_opening(folder: Path) -> dict[str, Any]:
    with patch("gkd_plus.models.fast.end_to_end.LEAST_SHARED", math.inf):
        return a_step("gkd_plus_off", folder, opening=256, **OURS)


def a_token(folder: Path, fixed_shapes: bool) -> dict[str, Any]:
    """The difference between two lengths leaves the prompts out. Each length is run once before it is timed."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    from gkd_plus.generation.fixed_decoder import FixedShapeDecoder
    from gkd_plus.generation.sampling import sample
    from gkd_plus.generation.settings import Sampling
    from gkd_plus.layouts.choice import causal_layout
    from gkd_plus.layouts.padded import PaddedLayout

    device, seconds = torch.device(DEVICE), []
    model = AutoModelForCausalLM.from_pretrained(folder / "teacher", dtype=step.DTYPE, device_map={"": device})
    causal_layout(model, "teacher", True, PaddedLayout(device))
    decoder = FixedShapeDecoder("teacher", device, fixed_shapes)
    prompts = [list(pair["question"].encode()) for pair in shapes.pairs(DECODED_ROWS)]
    for count in (2 + NEW_TOKENS, 2) * 2:
        config = GenerationConfig(do_sample=True, temperature=1.0, top_k=0, max_new_tokens=count)
        with measured() as result:
            sample(model, prompts, Sampling(config, device, DECODED_ROWS), 0, decoder=decoder)
        seconds.append(result["seconds"])
    assert decoder.is_on == fixed_shapes, "The decoder failed its check."
    return {"seconds": (seconds[2] - seconds[3]) / NEW_TOKENS}


trl_off, trl_on = partial(a_step, "trl_gkd_off"), partial(a_step, "trl_distillation_on")
ours_off, ours_on = partial(a_step, "gkd_plus_off", **OURS), partial(a_step, "gkd_plus_on", **OURS)
# Each group has a process of its own, since Liger and the compiler change theirs. The slowest to start come last.
GROUPS: list[dict[str, Callable[[Path], dict[str, Any]]]] = [
    {
        "off-policy, gkd_plus": ours_off,
        "off-policy, the matrix products": partial(a_step, "products_off"),
        **{f"off-policy, TRL in micro-batches of {rows}": partial(trl_off, batch=rows) for rows in (16, 8, 4)},
        "on-policy, gkd_plus": ours_on,
        "on-policy, TRL": trl_on,
        "a token, gkd_plus": partial(a_token, fixed_shapes=True),
        "a token, without fixed shapes": partial(a_token, fixed_shapes=False),
        "an opening of 256 tokens, shared": partial(ours_off, opening=256),
        "an opening of 256 tokens, not shared": unshared_opening,
    },
    {
        "off-policy, TRL with Liger": partial(trl_off, **LIGER),
        "on-policy, TRL with Liger": partial(trl_on, **LIGER),
        "off-policy, gkd_plus with Liger": partial(ours_off, **LIGER),
        "on-policy, gkd_plus with Liger": partial(ours_on, **LIGER),
    },
    {"on-policy, TRL with a static cache": partial(trl_on, cache_implementation="static")},
    {"off-policy, gkd_plus compiled": partial(ours_off, **COMPILED)},
    {"off-policy, TRL compiled": partial(trl_off, **COMPILED)},
]


def run_group(number: int, folder: Path) -> None:
    for name, case in GROUPS[number].items():
        try:
            report({name: case(folder)})
        except Exception as error:  # One of TRL's settings may not fit, say.
            report({name: {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}})
        gc.collect()


def results_of(number: int, folder: Path, seconds: float) -> dict[str, dict[str, Any]]:
    log, missing = folder / f"{number}.log", "not measured in time"
    with log.open("w") as file:
        command = [sys.executable, __file__, f"--group={number}", f"--folder={folder}"]
        try:
            if subprocess.run(command, stdout=file, timeout=max(0, seconds)).returncode:
                missing = "its process failed"
        except subprocess.TimeoutExpired:
            pass
    found = {name: result for each in reported(log.read_text()) for name, result in each.items()}
    return {name: found.get(name, {"error": missing}) for name in GROUPS[number]}


def tables(results: dict[str, dict[str, Any]]) -> str:
    """The targets set our defaults against the quickest of TRL's settings."""
    seconds = {name: result.get("seconds", math.nan) for name, result in results.items()}

    def trls_best(policy: str) -> float:
        own = [value for name, value in seconds.items() if name.startswith(f"{policy}, TRL") and not math.isnan(value)]
        return min(own, default=math.nan)

    off, on = seconds["off-policy, gkd_plus"], seconds["on-policy, gkd_plus"]
    targets = [
        ("On-policy speed against TRL's `DistillationTrainer`", trls_best("on-policy") / on, "at least 5"),
        ("Off-policy speed against TRL's `GKDTrainer`", trls_best("off-policy") / off, "at least 2"),
        (
            "Off-policy time against its matrix products",
            off / seconds["off-policy, the matrix products"],
            "at most 1.5",
        ),
        (f"Milliseconds a token for {DECODED_ROWS} rows", 1000 * seconds["a token, gkd_plus"], "at most 4"),
    ]
    lines = [f"| On {hardware()} | Milliseconds |", "|---|---|"]
    lines += [
        f"| {name} | {results[name].get('error') or f'{1000 * seconds[name]:,.1f}'} |" for name in sorted(results)
    ]
    if plain := [name for name, each in results.items() if not all(each.get(path, True) for path in PATHS)]:
        lines += ["", f"These did not take all of the paths for a GPU: {'; '.join(plain)}."]
    lines += ["", "| Target | Measured | Asked of a GPU |", "|---|---|---|"]
    return "\n".join(lines + [f"| {name} | {value:.2f} | {asked} |" for name, value, asked in targets])


def compare(folder: Path) -> None:
    end, results = time.monotonic() + SECONDS, {}
    os.environ["HF_HUB_OFFLINE"] = "1"
    one_gpu()
    names = ("qwen2.5-0.5b", "qwen2.5-1.5b") if CUDA else ("small", "small")
    for seed, (role, name) in enumerate(zip(("student", "teacher"), names, strict=True)):
        shapes.write_model(name, folder / role, seed, step.DTYPE, DEVICE)
    if CUDA:
        torch.cuda.empty_cache()
    for number in range(len(GROUPS) if CUDA else 1):
        results |= results_of(number, folder, end - time.monotonic())
    if CUDA:
        save("gpu", results)
    print(tables(results))
    losses = {name: each["loss"] for name, each in results.items() if name.startswith("off") and "loss" in each}
    check_agreement(losses, 5e-2 if CUDA else 1e-4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        run_group(options.group, options.folder)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch))
