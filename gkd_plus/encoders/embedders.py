"""Loads embedding models and rerankers as their folders describe them. It needs sentence-transformers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import TrainingArguments

try:
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.sentence_transformer import modules
except ModuleNotFoundError as error:
    raise ImportError("Embedding models need sentence-transformers. Install gkd-plus's `embedding` extra.") from error

from ..config.teacher_entries import TeacherEntry
from ..losses.contrastive import similarities
from ..models.fast.onednn import use_onednn
from ..models.loading.compatibility import describe
from ..models.loading.hub import find_file
from ..models.loading.kinds import embedder_type, head_of
from ..models.loading.weights import loading_kwargs
from ..models.replica import inference

Source: TypeAlias = str | Path | SentenceTransformer | CrossEncoder
_QUIET = {"convert_to_tensor": True, "show_progress_bar": False}


def _load(model: Source, given: Any, args: TrainingArguments) -> SentenceTransformer | CrossEncoder:
    if isinstance(model, str | Path):
        name, kwargs = str(model), loading_kwargs(given, args.trust_remote_code)
        config = describe(name, kwargs).config if find_file(name, "config.json", kwargs) else None
        kind = embedder_type(name, kwargs) or ("CrossEncoder" if config and head_of(config) else "SentenceTransformer")
        if kind not in ("SentenceTransformer", "CrossEncoder"):
            raise ValueError(f"{name} is a {kind}. Choose a model that gives one dense vector, or one score.")
        options = {key: kwargs.pop(key) for key in ("revision", "trust_remote_code", "token") if key in kwargs}
        if config and head_of(config) and (kind == "CrossEncoder") and config.num_labels > 1:
            raise ValueError(f"{name} is a classifier, and no cross-encoder of one score. Use `gkd-plus classifier`.")
        load = CrossEncoder if kind == "CrossEncoder" else SentenceTransformer
        model = load(name, device=str(args.device), model_kwargs=kwargs, **options)
        use_onednn(model)
    if not isinstance(model, SentenceTransformer | CrossEncoder):
        raise ValueError(f"Expected a name, a path or a SentenceTransformer, not a {type(model).__name__}.")
    return model.to(args.device)


def _is_cosine(model: SentenceTransformer) -> bool:
    if model.similarity_fn_name not in ("cosine", "dot"):
        raise ValueError(
            f"A model's similarity is `{model.similarity_fn_name}`. Only `cosine` and `dot` can be trained."
        )
    return bool(model.similarity_fn_name == "cosine")


def load_embedder(source: Source, args: TrainingArguments) -> SentenceTransformer:
    """A student. Only what the options ask for is changed, and a plain encoder gets embeddings of unit length."""
    model = _load(source, args.model_init_kwargs, args)
    if isinstance(model, CrossEncoder):
        raise ValueError("The student is a cross-encoder, which gives no embeddings. Use `gkd-plus classifier`.")
    is_plain = isinstance(source, str | Path) and not embedder_type(str(source), loading_kwargs(args.model_init_kwargs))
    normalize = True if args.normalize is None and is_plain else args.normalize
    for index, module in reversed(list(enumerate(model))):
        if isinstance(module, modules.Pooling) and args.pooling is not None:
            model[index] = modules.Pooling(module.embedding_dimension, args.pooling, module.include_prompt)
        if isinstance(module, modules.Normalize) and normalize is False:
            del model[index]
    if normalize and not isinstance(model[-1], modules.Normalize):
        model.append(modules.Normalize())
    if normalize is not None:
        model.similarity_fn_name = "cosine" if normalize else "dot"
    if args.max_length is not None:
        model.max_seq_length = min(args.max_length, model.max_seq_length or args.max_length)
    _is_cosine(model)
    return model


@dataclass(frozen=True)
class Candidates:
    """What a batch's questions are scored against."""

    questions: list[str]
    own: list[str]  # This rank's answers and negatives.
    all: list[str]  # Those of all ranks.
    joined: Callable[[Tensor], Tensor]  # From a row for each of `own` to one for each of `all`.
    likeliest: Tensor  # `[questions, all]`: those worth scoring, for a teacher that cannot afford all.


class Ranker(Protocol):
    model: nn.Module

    def scores(self, candidates: Candidates) -> Tensor:
        """`[questions, all]` logits, with -inf where it gives none."""

    def labels(self, columns: list[list[str]]) -> Tensor:
        """For sentence-transformers' losses: embeddings of one column, or the first's scores against the others."""


@dataclass
class Embedder:
    model: SentenceTransformer
    scale: float
    options: dict[str, Any] = field(default_factory=dict)  # For `encode`.
    to_student: Tensor | None = None  # `[its width, the student's]`

    def embed(self, texts: list[str], role: str = "") -> Tensor:
        """`role` is `_query` or `_document`, which have prompts of their own."""
        with inference(self.model):
            return getattr(self.model, f"encode{role}")(texts, **_QUIET, **self.options).float().clone()

    def scores(self, candidates: Candidates) -> Tensor:
        asked, offered = self.embed(candidates.questions, "_query"), self.embed(candidates.own, "_document")
        return similarities(asked, candidates.joined(offered), self.scale, _is_cosine(self.model))

    def labels(self, columns: list[list[str]]) -> Tensor:
        if len(columns) == 1:
            return self.embed(columns[0]) if self.to_student is None else self.embed(columns[0]) @ self.to_student
        asked, offered = self.embed(columns[0], "_query"), (self.embed(each, "_document") for each in columns[1:])
        return torch.stack([self.model.similarity_pairwise(asked, each) for each in offered], 1).squeeze(1)

    def fit_width(self, student: "Embedder", texts: list[str]) -> None:
        """Keeps its own main directions, and turns them to lie as close to the student's embeddings as they can."""
        if self.embed(texts[:1]).shape != student.embed(texts[:1]).shape:
            theirs, ours = F.normalize(self.embed(texts)), F.normalize(student.embed(texts))
            main = torch.linalg.svd(theirs.T @ theirs).U[:, : ours.shape[1]]
            left, _, right = torch.linalg.svd((theirs @ main).T @ ours, full_matrices=False)
            self.to_student = main @ left @ right


@dataclass
class Reranker:
    model: CrossEncoder

    def _logits(self, pairs: list[tuple[str, str]]) -> Tensor:
        with inference(self.model):
            found = self.model.predict(pairs, activation_fn=nn.Identity(), **_QUIET)
        return found.float().clone()  # type: ignore[no-any-return]

    def scores(self, candidates: Candidates) -> Tensor:
        pairs = [(candidates.questions[i], candidates.all[j]) for i, j in candidates.likeliest.nonzero().tolist()]
        logits = self._logits(pairs)
        return logits.new_full(candidates.likeliest.shape, -torch.inf).masked_scatter(candidates.likeliest, logits)

    def labels(self, columns: list[list[str]]) -> Tensor:
        each = [self._logits(list(zip(columns[0], column, strict=True))) for column in columns[1:]]
        return torch.stack(each, 1).squeeze(1)


def load_ranker(entry: TeacherEntry, args: TrainingArguments) -> Embedder | Reranker:
    model = _load(entry.model, entry.init_kwargs, args)
    if isinstance(model, CrossEncoder):
        return Reranker(model)  # It reads two texts at once, so it keeps its own length.
    options = {}
    if args.max_length is not None and args.max_length < (model.max_seq_length or args.max_length + 1):
        options["processing_kwargs"] = {"text": {"max_length": args.max_length}}
    _is_cosine(model)
    return Embedder(model, args.similarity_scale, options)
