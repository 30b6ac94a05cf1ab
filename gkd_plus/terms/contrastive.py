"""The loss of an embedding model. It needs sentence-transformers."""

import torch
import torch.nn.functional as F
import xxhash
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import all_gather_with_grad
from torch import Tensor, nn
from transformers import TrainingArguments

from ..core.distributed import gathered, rank
from ..losses.contrastive import false_negatives, similarities
from ..losses.functional import divergence_loss


def _everyones(values: Tensor, counts: list[int]) -> Tensor:
    """All ranks' rows, with gradients flowing back to the rank that made them."""
    if len(counts) == 1:
        return values
    padded = all_gather_with_grad(F.pad(values, (0, 0, 0, max(counts) - len(values))))
    return torch.cat([part[:count] for part, count in zip(padded.split(max(counts)), counts, strict=True)])


class DistilledContrastiveLoss(nn.Module):
    """Each question is scored against every rank's answers and hard negatives."""

    def __init__(
        self, model: SentenceTransformer, args: TrainingArguments, teacher: SentenceTransformer | None
    ) -> None:
        super().__init__()
        self.model = model  # sentence-transformers gives the optimizer the parameters of the loss.
        self.args, self.encode = args, None if teacher is None else teacher.encode
        self.teacher_cosine = teacher is None or teacher.similarity_fn_name != "dot"

    def forward(self, embeddings: list[Tensor], texts: list[list[str]]) -> dict[str, Tensor]:
        args, device = self.args, embeddings[0].device
        questions, candidates = ([xxhash.xxh3_64_intdigest(text.encode()) >> 1 for text in part] for part in texts)
        ranks = gathered([(candidates, questions + [-1] * (len(candidates) - len(questions)))])
        counts = [len(keys) for keys, _ in ranks]
        targets = torch.arange(len(questions), device=device) + sum(counts[: rank()])
        keys = (torch.tensor([key for part in ranks for key in part[side]], device=device) for side in (0, 1))
        excluded = false_negatives(torch.tensor(questions, device=device), targets, *keys)

        def scores(asked: Tensor, offered: Tensor, cosine: bool) -> Tensor:
            return similarities(asked, _everyones(offered, counts), excluded, args.similarity_scale, cosine)

        ours = scores(embeddings[0], embeddings[1], args.normalize)
        terms = {"cross_entropy": args.ce_weight * F.cross_entropy(ours, targets)}
        if self.encode is not None and args.distill_weight:
            theirs = [self.encode(part, convert_to_tensor=True, show_progress_bar=False).to(device) for part in texts]
            terms["divergence"] = divergence_loss(
                ours, scores(theirs[0], theirs[1], self.teacher_cosine), **args.divergence_kwargs()
            )
        return terms
