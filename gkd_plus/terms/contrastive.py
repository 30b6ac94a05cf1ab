"""The losses of an embedding model. They need sentence-transformers."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.util import all_gather_with_grad, pairwise_cos_sim, pairwise_dot_score
from torch import Tensor, nn
from transformers import TrainingArguments

from ..core.distributed import gathered, rank
from ..encoders.embedders import Candidates, Ranker
from ..losses.contrastive import false_negatives, similarities
from ..losses.functional import divergence_loss

Features = list[dict[str, Any]]  # For each column. They also hold its `texts`, with None where a row has none.


def _everyones(values: Tensor, counts: list[int]) -> Tensor:
    """All ranks' rows, with gradients flowing back to the rank that made them."""
    if len(counts) == 1:
        return values
    padded = all_gather_with_grad(F.pad(values, (0, 0, 0, max(counts) - len(values))))
    return torch.cat([part[:count] for part, count in zip(padded.split(max(counts)), counts, strict=True)])


def _keys(texts: list[str | None], device: torch.device) -> Tensor:
    return torch.tensor([-1 if x is None else xxhash.xxh3_64_intdigest(x.encode()) >> 1 for x in texts], device=device)


class EmbeddingLoss(nn.Module):
    """A caller's own loss, or else the one that suits the batch. The teacher is no submodule, so it is not trained."""

    def __init__(
        self, model: SentenceTransformer, args: TrainingArguments, teacher: Ranker | None, own: nn.Module | None
    ) -> None:
        super().__init__()
        self.model, self.args, self.teacher, self.own = model, args, teacher, own
        self.is_cosine = model.similarity_fn_name == "cosine"
        self.of_embeddings = losses.EmbedDistillLoss(model, "cosine" if self.is_cosine else "mse")
        self.of_scores = losses.DistillKLDivLoss(model, self._pairwise, args.distill_temperature)
        self.of_margins = losses.MarginMSELoss(model, self._pairwise)
        self.of_pairs = losses.CoSENTLoss(model, 1.0, self._pairwise)

    def _pairwise(self, questions: Tensor, answers: Tensor) -> Tensor:
        similarity = pairwise_cos_sim if self.is_cosine else pairwise_dot_score
        return self.args.similarity_scale * similarity(questions, answers)  # type: ignore[no-any-return]

    def forward(self, features: Features, labels: Tensor | None) -> Tensor | dict[str, Tensor]:
        columns = [each.pop("texts") for each in features]
        if self.own is not None:
            return self.own(features, self.teacher.labels(columns) if self.teacher else labels)  # type: ignore[no-any-return]
        if self.teacher is not None and len(columns) == 1:
            return {"distance": self.args.distill_weight * self.of_embeddings(features, self.teacher.labels(columns))}
        if labels is None:
            return self._contrastive([self.model(each)["sentence_embedding"] for each in features], columns)
        has_all_scores = labels.dim() == 2 and labels.shape[1] == len(columns) - 1
        loss = self.of_pairs if len(columns) == 2 else self.of_scores if has_all_scores else self.of_margins
        return {"score_loss": self.args.distill_weight * loss(features, labels)}

    def _contrastive(self, embeddings: list[Tensor], columns: list[list[Any]]) -> dict[str, Tensor]:
        """Each question is scored against every rank's answers and hard negatives."""
        args, device, questions = self.args, embeddings[0].device, columns[0]
        rows, own = zip(*((i, x) for column in columns[1:] for i, x in enumerate(column) if x is not None), strict=True)
        ranks = gathered([(own, questions + [None] * (len(own) - len(questions)))])
        counts, (texts, asked_by) = [len(x) for x, _ in ranks], ([x for each in ranks for x in each[i]] for i in (0, 1))
        places = torch.arange(len(own), device=device) + sum(counts[: rank()])
        targets, joined = places[: len(questions)], partial(_everyones, counts=counts)
        excluded = false_negatives(_keys(questions, device), targets, _keys(texts, device), _keys(asked_by, device))
        ours = similarities(embeddings[0], joined(torch.cat(embeddings[1:])), args.similarity_scale, self.is_cosine)
        ours = ours.masked_fill(excluded, -torch.inf)
        terms = {"cross_entropy": args.ce_weight * F.cross_entropy(ours, targets)}
        if self.teacher is not None and args.distill_weight:
            rows_own = torch.zeros_like(excluded).index_put(
                (torch.tensor(rows, device=device), places), excluded.new_ones(())
            )
            others = ours.detach().masked_fill(rows_own, -torch.inf).topk(min(args.reranked_negatives, len(texts)))
            likeliest = rows_own.scatter(1, others.indices, True) & ~excluded
            theirs = self.teacher.scores(Candidates(questions, list(own), texts, joined, likeliest))
            unscored = excluded | theirs.isneginf()
            sides = (side.masked_fill(unscored, -torch.inf) for side in (ours, theirs))
            terms["divergence"] = divergence_loss(*sides, **args.divergence_kwargs())
        return terms
