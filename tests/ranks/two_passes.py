"""Two BERT forward passes before one backward pass, under plain DDP. Prints how each setting ends."""

import torch
from transformers import AutoModel

from tests import tiny


def attempt(broadcast_buffers):
    bert = tiny.model("bert", auto=AutoModel).train()
    model = torch.nn.parallel.DistributedDataParallel(bert, broadcast_buffers=broadcast_buffers)
    ids = torch.tensor([[5, 6, 7]])
    first, second = (model(ids, token_type_ids=ids * 0).pooler_output for _ in range(2))
    try:
        (first @ second.T).sum().backward()
    except RuntimeError as error:
        return str(error)
    return "trains"


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    for broadcast_buffers in (False, True):
        print(f"broadcast_buffers={broadcast_buffers}: {attempt(broadcast_buffers)}", flush=True)
    torch.distributed.destroy_process_group()
