"""What an embedding model finds for held-out rows, as the records that a report reads."""

import statistics
from collections.abc import Sequence

from sentence_transformers.util import cos_sim, dot_score, semantic_search

from ..data.texts import Cells
from ..encoders.embedders import Embedder, Reranker
from ..report.stored import Stored

_FOUND = 10


class Search:
    """Each distinct question ranks all answers and negatives. Plain sentences rank each other."""

    def __init__(self, rows: Sequence[Cells]) -> None:
        self.is_plain = "text" in rows[0]
        self.right: dict[str, list[str]] = {}
        scores = [row["scores"][0] for row in rows if "scores" in row and not row["negatives"]]
        middle = statistics.fmean(scores) if scores else 0  # Of pairs with a score, the better ones are answers.
        for row in rows:
            if not scores or row["scores"][0] >= middle:
                self.right.setdefault(row.get("question") or row["text"], []).append(row.get("answer", ""))
        texts = (text for row in rows for text in (row.get("answer") or row["text"], *row.get("negatives", ())))
        self.questions, self.texts = list(self.right), list(dict.fromkeys(texts))

    def found_by(self, model: Embedder) -> list[list[str]]:
        """For each question, from the best. With few sentences it is fewer, or any two models would agree."""
        offered = model.embed(self.texts, "" if self.is_plain else "_document")
        asked = offered if self.is_plain else model.embed(self.questions, "_query")
        count = min(_FOUND, len(self.texts) // 10 + 1) if self.is_plain else _FOUND
        similarity = cos_sim if model.model.similarity_fn_name == "cosine" else dot_score
        hits = semantic_search(asked, offered, top_k=count + 1, score_function=similarity)
        found = ([self.texts[hit["corpus_id"]] for hit in each] for each in hits)
        return [
            [text for text in texts if text != question or not self.is_plain][:count]
            for question, texts in zip(self.questions, found, strict=True)
        ]

    def reranked_by(self, model: Reranker, found: list[list[str]]) -> list[list[str]]:
        """It cannot afford all texts, so it gets those that were `found`, and the right ones."""
        ranked = []
        for question, texts in zip(self.questions, found, strict=True):
            texts = list(dict.fromkeys(texts + self.right[question]))
            scores = model.labels([[question] * len(texts), texts])
            ranked.append([texts[place] for place in scores.argsort(descending=True)[:_FOUND]])
        return ranked

    def records(self, found: list[list[str]], teachers: list[list[str]] | None) -> list[Stored]:
        records = []
        for place, (question, texts) in enumerate(zip(self.questions, found, strict=True)):
            ranks, scores = [rank for rank, text in enumerate(texts, 1) if text in self.right[question]], {}
            if not self.is_plain:
                scores["mrr@10"] = 1 / ranks[0] if ranks else 0.0
                scores |= {f"recall@{k}": sum(x <= k for x in ranks) / len(set(self.right[question])) for k in (1, 5)}
            if teachers is not None and texts:
                compared = len(texts) if self.is_plain else 1
                scores["agreement"] = len({*texts[:compared]} & {*teachers[place][:compared]}) / compared
            shown = {"prompt": question, "completion": "".join(texts[:1]), "reference": self.right[question][0]}
            records.append(shown | {"scores": scores, "is_label": False})
        return records
