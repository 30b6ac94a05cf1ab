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
if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """A folder of tiny saved models, each with its tokenizer."""
    from tests.tiny import save_zoo

    return save_zoo(tmp_path_factory.mktemp("zoo"))
