"""Two BERT forward passes before one backward pass, under plain DDP. Prints how each setting ends."""

from contextlib import nullcontext
from unittest.mock import patch

import torch
from transformers import AutoModel

from tests import tiny


def attempt(**options):
    model = torch.nn.parallel.DistributedDataParallel(tiny.model("bert", auto=AutoModel).train(), **options)
    first, second = (model(torch.tensor([[5, 6, 7]])).pooler_output for _ in range(2))
    try:
        (first @ second.T).sum().backward()
    except RuntimeError as error:
        return str(error)
    return "trains"


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    print(f"as it is: {attempt()}", flush=True)
    with patch("torch.autograd._unsafe_preserve_version_counter", nullcontext):
        print(f"unguarded, no broadcast: {attempt(forward_sync_buffers=False)}", flush=True)
        print(f"unguarded: {attempt()}", flush=True)
    torch.distributed.destroy_process_group()
