"""In-batch contrastive loss, and distillation over the same rows of similarities."""

import torch
import torch.nn.functional as F
from torch import Tensor


def false_negatives(questions: Tensor, targets: Tensor, candidates: Tensor, asked_by: Tensor) -> Tensor:
    """`[questions, candidates]`: true where a candidate is a right answer but not the row's own target.

    `questions` and `candidates` are hashes of texts. `asked_by` has the hash of the question that each candidate
    answers, and any other value for a hard negative.
    """
    answers = (asked_by[None] == questions[:, None]).float()
    right = answers @ (candidates[:, None] == candidates[None]).float() > 0
    return right.scatter(1, targets[:, None], False)


def similarities(questions: Tensor, candidates: Tensor, scale: float, cosine: bool = True) -> Tensor:
    with torch.autocast(questions.device.type, enabled=False):
        sides = [F.normalize(x.float(), dim=-1) if cosine else x.float() for x in (questions, candidates)]
        return sides[0] @ sides[1].T * scale
