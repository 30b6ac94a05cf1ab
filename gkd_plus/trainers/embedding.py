"""Contrastive training and distillation of embedding models, on sentence-transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, set_seed

try:
    from sentence_transformers import (
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer import evaluation, modules
except ModuleNotFoundError as error:
    raise ImportError("Embedding models need sentence-transformers. Install gkd-plus's `embedding` extra.") from error

from ..config.declaring import option
from ..config.options import (
    DivergenceOptions,
    TeacherNameOptions,
    checked_columns,
)
from ..config.safe_config import SafeConfig
from ..config.teacher_entries import read_entries
from ..core.distributed import note, together, world_size
from ..core.launch import refuse_data_parallel, student_is_sharded
from ..data.pairs import PAIR_COLUMNS, note_long_texts, prepare_pairs
from ..data.prepare import Rows, named_splits
from ..models.loading.overwriting import refuse_to_overwrite_base, refuse_to_overwrite_teacher
from ..models.loading.weights import loading_kwargs
from ..runs.publishing import Export, Publishing
from ..runs.record import loaded_teacher_settings
from ..runs.stopping import Stopping
from ..terms.contrastive import DistilledContrastiveLoss
from ..wiring.unused_options import OF_A_CONFIG, WITHOUT_A_TEACHER, unused_options


@dataclass
class EmbeddingConfig(TeacherNameOptions, DivergenceOptions, SafeConfig, SentenceTransformerTrainingArguments):
    """sentence-transformers' training arguments, plus the options in `docs/options.md`."""

    ce_weight: float = option(1.0, "Weight of the contrastive cross-entropy.", 0)
    pooling: str | None = option(
        None, "`mean` or `cls`. Default: the model's own, or `mean` for a plain encoder.", choices=(None, "mean", "cls")
    )
    normalize: bool = option(True, "Unit-length embeddings and cosine similarity. False uses the dot product.")
    similarity_scale: float = option(20.0, "Multiplies both models' similarities before the softmax.", 1e-6)
    max_length: int | None = option(None, "The most tokens in a text. Default: each model's own limit.")
    dataset_columns: dict[str, str] | str | None = option(
        None, "Your columns for `question`, `answer` and `negatives`.", on_resume="ignore"
    )
    model_init_kwargs: dict[str, Any] | str | None = option(
        None, "Passed to the student's `from_pretrained`.", on_resume="ignore"
    )
    trust_remote_code: bool = option(False, "Allow models that bring their own code.", on_resume="ignore")

    def _check(self) -> None:
        checked_columns(self.dataset_columns, PAIR_COLUMNS)


def _load(
    model: str | Path | SentenceTransformer, kwargs: dict[str, Any] | str | None, args: EmbeddingConfig
) -> SentenceTransformer:
    if isinstance(model, str | Path):
        kwargs = loading_kwargs(kwargs, args.trust_remote_code)
        options = {key: kwargs.pop(key) for key in ("revision", "trust_remote_code", "token") if key in kwargs}
        model = SentenceTransformer(str(model), device=str(args.device), model_kwargs=kwargs, **options)
    if not isinstance(model, SentenceTransformer):
        raise ValueError(f"Expected a name, a path or a SentenceTransformer, not a {type(model).__name__}.")
    if args.max_length is not None:
        model.max_seq_length = min(args.max_length, model.max_seq_length or args.max_length)
    return model.to(args.device)


def _only_teacher(args: EmbeddingConfig, given: str | Path | SentenceTransformer | None) -> tuple[Any, Any]:
    """And what it is loaded with."""
    if not args.teachers:
        return args.teacher_model_name_or_path if given is None else given, args.teacher_model_init_kwargs
    entry, *others = read_entries(args, given)
    if others or set(args.teachers[0]) - {"model", "init_kwargs"}:
        raise ValueError("EmbeddingTrainer takes one of `teachers`, with only a `model` and its `init_kwargs`.")
    return entry.model, entry.init_kwargs


def _name_of(model: SentenceTransformer | None) -> str:
    return getattr(getattr(getattr(model, "transformers_model", None), "config", None), "name_or_path", "")


def _shape_student(model: SentenceTransformer, args: EmbeddingConfig) -> None:
    for index, module in reversed(list(enumerate(model))):
        if isinstance(module, modules.Pooling) and args.pooling is not None:
            model[index] = modules.Pooling(module.embedding_dimension, args.pooling)
        if isinstance(module, modules.Normalize) and not args.normalize:
            del model[index]
    if args.normalize and not isinstance(model[-1], modules.Normalize):
        model.append(modules.Normalize())
    model.similarity_fn_name = "cosine" if args.normalize else "dot"


def retrieval_evaluator(pairs: Rows, batch_size: int) -> evaluation.InformationRetrievalEvaluator:
    """Ranks all the distinct answers and negatives for each distinct question."""
    corpus: dict[str, str] = {}
    relevant: dict[str, set[str]] = {}
    for row in pairs:
        corpus |= {text: text for text in (row["answer"], *row["negatives"])}
        relevant.setdefault(row["question"], set()).add(row["answer"])
    options = {"batch_size": batch_size, "precision_recall_at_k": [1, 5, 10], "accuracy_at_k": [1], "write_csv": False}
    return evaluation.InformationRetrievalEvaluator({text: text for text in relevant}, corpus, relevant, **options)


@dataclass
class _PairCollator:
    preprocess: Callable[[list[str]], Mapping[str, Tensor]]
    valid_label_columns = ()

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        texts = [row["question"] for row in rows], [row["answer"] for row in rows]
        texts[1].extend(text for row in rows for text in row["negatives"])
        features = [dict(self.preprocess(part)) for part in texts]
        return {"features": features, "texts": list(texts), "return_loss": True}


class EmbeddingTrainer(Publishing, Stopping, SentenceTransformerTrainer):
    """Trains on question/answer pairs with optional hard negatives, and optionally follows a teacher's similarities.

    `model` and `teacher_model` are names or paths of plain encoders or sentence-transformers models, or loaded
    `SentenceTransformer`s. The teacher may have any tokenizer and width.
    """

    def __init__(
        self,
        model: str | Path | SentenceTransformer,
        args: EmbeddingConfig | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | None = None,
        *,
        teacher_model: str | Path | SentenceTransformer | None = None,
        peft_config: PeftConfig | None = None,
        evaluator: Callable | None = None,
        **kwargs: Any,
    ) -> None:
        args = EmbeddingConfig.of(args)
        refuse_data_parallel(args)
        teacher, teachers_kwargs = _only_teacher(args, teacher_model)
        for message in unused_options(args, OF_A_CONFIG + WITHOUT_A_TEACHER * (teacher is None)):
            note(message)
        if student_is_sharded(args) or args.prompts:
            raise ValueError(
                "EmbeddingTrainer supports neither a sharded student nor `prompts`. Use DDP, and put prompts in "
                "`dataset_columns` templates."
            )
        if not args.ce_weight and (teacher is None or not args.distill_weight):
            raise ValueError(
                "There is nothing to optimise. Raise `ce_weight`, or give a teacher and a `distill_weight`."
            )
        names = [str(each) if isinstance(each, str | Path) else _name_of(each) for each in (model, teacher)]
        refuse_to_overwrite_teacher(args.output_dir, names[1])
        columns = checked_columns(args.dataset_columns, PAIR_COLUMNS)
        train_dataset = prepare_pairs(train_dataset, "train", columns)
        eval_dataset = prepare_pairs(eval_dataset, "eval", columns)
        step_rows = args.per_device_train_batch_size * world_size()
        if args.dataloader_drop_last and hasattr(train_dataset, "__len__") and len(train_dataset) < step_rows:
            raise ValueError(f"{len(train_dataset)} rows do not fill one batch of {step_rows}. Lower the batch size.")
        args.accelerator_config.dispatch_batches = False  # Batches hold text, which cannot be dispatched.
        set_seed(args.seed)
        with together():
            model = _load(model, args.model_init_kwargs, args)
            self.teacher_model = None if teacher is None else _load(teacher, teachers_kwargs, args).eval()
        _shape_student(model, args)
        if model.max_seq_length and isinstance(model.tokenizer, PreTrainedTokenizerBase):
            for split, pairs in named_splits(train_dataset, eval_dataset):
                note_long_texts(pairs, split, model.tokenizer, model.max_seq_length)
        if peft_config is not None:
            refuse_to_overwrite_base(args.output_dir, names[0])
            model.add_adapter(peft_config)
        if evaluator is None and eval_dataset is not None:
            evaluator = retrieval_evaluator(eval_dataset, args.per_device_eval_batch_size)
        loss, collator = DistilledContrastiveLoss(model, args, self.teacher_model), _PairCollator(model.preprocess)
        super().__init__(model, args, train_dataset, eval_dataset, loss, evaluator, collator, **kwargs)
        self.loss_is_scaled_for_ga = False
        self._read_from, self._export = names, Export(names[0], names[1] or None)

    def add_model_card_callback(self, default_args_dict: dict[str, Any]) -> None:
        """It would collect training rows for the model's card."""

    def _teacher_settings(self) -> dict[str, str]:
        return loaded_teacher_settings(self.teacher_model)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, dict]:
        terms = self.loss([model(dict(part))["sentence_embedding"] for part in inputs["features"]], inputs["texts"])
        self.track_loss_components(terms)
        loss = torch.stack(list(terms.values())).sum()
        return (loss, {}) if return_outputs else loss
