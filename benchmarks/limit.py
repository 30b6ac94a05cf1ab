"""The least time that a piece of work could take here: its matrix products, at the best rate of any backend."""

import statistics
import time
from collections.abc import Callable
from os.path import commonprefix
from typing import Any

import torch
from harness import CUDA, DEVICE

from gkd_plus.core._onednn import onednn_linear, onednn_weight, suits_onednn


def _rate(product: Callable[[], object], operations: int) -> float:
    seconds = []
    for _ in range(25):
        start = time.perf_counter()
        product()
        if CUDA:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return operations / statistics.median(seconds)


def best_rate() -> float:
    """Operations a second on large square matrices, with the weight arranged beforehand where a backend allows it."""
    side = 8192 if CUDA else 1536
    a, b, out = torch.randn(3, side, side, device=DEVICE, dtype=torch.bfloat16 if CUDA else torch.float32)
    backends: list[Callable[[], object]] = [lambda: torch.mm(a, b.T, out=out), lambda: torch.mm(a, b, out=out)]
    if suits_onednn(b):
        arranged = onednn_weight(b, side)
        backends.append(lambda: onednn_linear(a, arranged, None))
    return max(_rate(backend, 2 * side**3) for backend in backends)


def step_operations(trainer: Any, rows: Any) -> float:
    """Of a gkd_plus trainer's off-policy step on these encoded rows, with no padding and any shared prefix once."""
    prefix = len(commonprefix(list(rows["input_ids"])))
    tokens = prefix + sum(len(ids) - prefix for ids in rows["input_ids"])
    pairs = (prefix**2 + sum(len(ids) ** 2 - prefix**2 for ids in rows["input_ids"])) / 2  # Of tokens, in attention.
    targets = sum(label != -100 for labels in rows["labels"] for label in labels)

    def operations(model: Any, passes: int) -> float:
        """With 2 `passes` the gradient goes back through each weight. A trained weight and attention need a third."""
        head, total = model.get_output_embeddings(), 0.0
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                own = passes + (passes > 1 and layer.weight.requires_grad)
                total += 2 * own * layer.weight.numel() * (targets if layer is head else tokens)
        config = model.config
        width = config.num_attention_heads * config.head_dim if hasattr(config, "head_dim") else config.hidden_size
        return total + 4 * (2 * passes - 1) * pairs * width * config.num_hidden_layers

    return operations(trainer.model, 2) + operations(trainer.teacher_model, 1)
