"""The slow and obvious way to compute what the fast paths compute. It shares no code with them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..losses.functional import IGNORE


def divergence(student_logits: Tensor, teacher_logits: Tensor, name: str = "jsd") -> Tensor:
    """One value a token, in fp64 on the CPU, with the default `beta` and `skew_alpha`."""
    q, p = (logits.cpu().double().softmax(-1) for logits in (student_logits, teacher_logits))

    def kl(a: Tensor, b: Tensor) -> Tensor:
        return (a * (a.log() - b.log())).sum(-1)

    formulas = {
        "jsd": lambda: (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2,
        "forward_kl": lambda: kl(p, q),
        "reverse_kl": lambda: kl(q, p),
        "skew_kl": lambda: kl(p, 0.1 * p + 0.9 * q),
        "skew_reverse_kl": lambda: kl(q, 0.1 * q + 0.9 * p),
        "tvd": lambda: (p - q).abs().sum(-1) / 2,
    }
    return formulas[name]()


def logits(model: PreTrainedModel, ids: list[int]) -> Tensor:
    """`[length, vocab]` for one row alone, with no padding and no cache."""
    return model(torch.tensor([ids], device=model.device), use_cache=False).logits[0]


def supervised_logits(model: PreTrainedModel, rows: Sequence[dict[str, list[int]]]) -> Tensor:
    """`[tokens, vocab]`: the logits that predict each supervised token."""
    parts = []
    for row in rows:
        supervised = [position for position, label in enumerate(row["labels"][1:]) if label != IGNORE]
        parts.append(logits(model, row["input_ids"])[supervised])
    return torch.cat(parts)


def next_token(
    values: Tensor,
    seen: list[int],
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    repetition_penalty: float,
) -> Tensor:
    """Each token's probability, from the logits `values` that follow the tokens `seen`."""
    values = values.cpu().double()
    for token in set(seen):
        values[token] *= repetition_penalty if values[token] < 0 else 1 / repetition_penalty
    probs, order = (values / temperature).softmax(-1).sort(descending=True)
    probs[top_k:] = 0
    probs[(probs.cumsum(0) - probs) / probs.sum() >= top_p] = 0
    probs[probs < min_p * probs[0]] = 0
    return (probs / probs.sum())[order.argsort()]


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The length of the difference as a share of the expected length, over all the tensors as one vector."""
    ours, theirs = (torch.cat([x.detach().cpu().double().flatten() for x in side]) for side in (actual, expected))
    return ((ours - theirs).norm() / theirs.norm()).item()
