"""`gkd-plus check`: the table of versions and results."""

import logging
import platform
import sys
from importlib import metadata

import datasets
import torch
import transformers

from ..check.suite import Result, run_checks
from ..core.distributed import logger, rank, world_size
from ..core.launch import uses_fsdp
from ..core.terminal import printable
from ..models.fast.first_use import FAILED_ITS_CHECK

_PACKAGES = "gkd-plus torch transformers trl peft accelerate datasets deepspeed triton flash-attn bitsandbytes vllm"


def check(use_cpu: bool) -> None:
    """Exits with 1 unless every check passes."""
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    on_cpu = use_cpu or not torch.accelerator.is_available()
    # As in a training job, the arguments join the ranks up in the way that the launcher asks for.
    args = transformers.TrainingArguments(use_cpu=on_cpu, report_to="none")
    _say(_machine(args.device, _layout(args)))
    _say(f"\n{'':46}{'error':>9}{'limit':>9}")
    failures = 0
    logger.addFilter(_is_about_a_fast_path)
    try:
        for result in run_checks(args.device):
            _say(_line(result))
            failures += not result.passed
    finally:
        logger.removeFilter(_is_about_a_fast_path)
    _say(f"\n{failures} of these checks did not pass." if failures else "\nEvery check that could run here passed.")
    if failures:
        sys.exit(1)


def _is_about_a_fast_path(record: logging.LogRecord) -> bool:
    """Notes about the made-up rows would break up the table."""
    return FAILED_ITS_CHECK in record.getMessage()


def _say(text: str) -> None:
    if rank() == 0:
        print(printable(text), flush=True)


def _layout(args: transformers.TrainingArguments) -> str:
    if args.deepspeed_plugin is not None:
        return f"ZeRO-{args.deepspeed_plugin.zero_stage}"
    if uses_fsdp(args) and args.device.type != "cpu":  # On CPUs accelerate leaves FSDP out.
        return "FSDP"
    return "DDP" if world_size() > 1 else "no launcher"


def _machine(device: torch.device, layout: str) -> str:
    name = device.type
    if device.type == "cuda":
        name = f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
    elif device.type == "cpu":
        name = f"CPU ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    facts = {"device": name, "ranks": f"{world_size()} ({layout})"}
    facts["python"] = f"{platform.python_version()} on {platform.system()}"
    for package in _PACKAGES.split():
        try:
            facts[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            facts[package] = "not installed"
    return "\n".join(f"{key:14}{value}" for key, value in facts.items())


def _line(result: Result) -> str:
    error = "" if result.error is None else f"{result.error:.1e}"
    reason = result.reason.partition("\n")[0][:200]
    return f"{result.name:46}{error:>9}{result.limit:9.1e}  {result.verdict}{f': {reason}' if reason else ''}"
