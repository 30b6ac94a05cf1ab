import os
import shutil
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
needs_deepspeed = pytest.mark.skipif(
    not (find_spec("deepspeed") and shutil.which("c++")), reason="on a CPU, DeepSpeed needs Linux and a C++ compiler"
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def python(*arguments, cwd=ROOT, gpus=False):
    env = os.environ | {"PYTHONPATH": str(ROOT)} | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900
    )


def accelerate(config, ranks, *arguments, port=None):
    options = "--config_file", ROOT / f"accelerate_configs/{config}.yaml", "--main_process_port", port or free_port()
    return python("-m", "accelerate.commands.launch", *options, "--num_processes", ranks, *arguments)


def assert_succeeded(done):
    """Shows the ranks' own errors, without the launcher's long report that follows them."""
    assert done.returncode == 0, done.stdout.partition("failed (exitcode")[0][-6000:]
