import gc
import os
import sys
from pathlib import Path

os.environ |= {
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed looks for ninja.
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
if not os.environ.get("GKD_PLUS_TEST_GPU"):  # One process that sees several GPUs would be refused.
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

import pytest


def pytest_collection_finish():
    gc.freeze()  # Every `train` collects garbage, which would spend most of a second on the libraries' own objects.


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """A folder of tiny saved models, each with its tokenizer."""
    from tests import agent, seeing, tiny
    from tests.ranks import long_rows

    folder = tiny.save_zoo(tmp_path_factory.mktemp("zoo"))
    agent.save_models(folder / "agent")
    seeing.save_models(folder)
    long_rows.save_models(folder)
    return folder
