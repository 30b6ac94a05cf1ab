"""Contrastive training and distillation of embedding models, on sentence-transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from peft import PeftConfig
from torch import nn
from torch.utils.data import BatchSampler
from transformers import PreTrainedTokenizerBase, set_seed

from ..encoders.embedders import (
    Embedder,
    Reranker,
    Source,
    load_embedder,
    load_ranker,
)  # It says if the library is missing.

# isort: split
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import evaluation

from ..config.declaring import option
from ..config.options import DivergenceOptions, EncoderOptions, TeacherNameOptions, checked_columns
from ..config.plain_teachers import name_of, only_teacher
from ..config.safe_config import SafeConfig
from ..core.distributed import note, together
from ..core.launch import refuse_data_parallel, student_is_sharded
from ..data.formats import JSON_COLUMN
from ..data.pairs import PAIR_COLUMNS, prepare_pairs
from ..data.prepare import Rows, named_splits
from ..data.texts import Cells, head, note_long_texts
from ..encoders.pair_batches import PairCollator, as_columns, check_rows, give_prompts
from ..models.loading.overwriting import refuse_to_overwrite_base
from ..runs.publishing import Export, Publishing
from ..runs.record import loaded_teacher_settings
from ..runs.stopping import Stopping
from ..terms.contrastive import EmbeddingLoss
from ..wiring.unused_options import FOR_EMBEDDINGS, OF_A_CONFIG, WITHOUT_A_TEACHER, unused_options

_FOR_THE_WIDTH = 2048  # Sentences, from which the map between two widths is found.


@dataclass
class EmbeddingConfig(
    EncoderOptions, TeacherNameOptions, DivergenceOptions, SafeConfig, SentenceTransformerTrainingArguments
):
    """sentence-transformers' training arguments, plus the options in `docs/reference/options.md`."""

    ce_weight: float = option(1.0, "Weight of the contrastive cross-entropy.", 0)
    pooling: str | None = option(
        None, "`mean` or `cls`. Default: the model's own, or `mean` for a plain encoder.", choices=(None, "mean", "cls")
    )
    normalize: bool | None = option(
        None,
        "Unit-length embeddings and cosine similarity. False uses the dot product. Default: as the model has it, and "
        "true for a plain encoder.",
    )
    similarity_scale: float = option(20.0, "Multiplies both models' similarities before the softmax.", 1e-6)
    reranked_negatives: int = option(
        3, "Beside a question's own texts, a cross-encoder scores so many of the batch that the student likes best.", 1
    )

    def _check(self) -> None:
        checked_columns(self.dataset_columns, PAIR_COLUMNS)


def _parts(rows: Rows) -> list[Rows]:
    return [] if rows is None else list(rows.values()) if isinstance(rows, dict) else [rows]


def retrieval_evaluator(pairs: Rows, batch_size: int) -> evaluation.InformationRetrievalEvaluator | None:
    """Ranks all the distinct answers and negatives for each distinct question."""
    corpus: dict[str, str] = {}
    relevant: dict[str, set[str]] = {}
    for row in (row for part in _parts(pairs) for row in part if "question" in row and len(row.get("scores", ())) != 1):
        corpus |= {text: text for text in (row["answer"], *row["negatives"])}
        relevant.setdefault(row["question"], set()).add(row["answer"])
    options = {"batch_size": batch_size, "precision_recall_at_k": [1, 5, 10], "accuracy_at_k": [1], "write_csv": False}
    questions = {text: text for text in relevant}
    return evaluation.InformationRetrievalEvaluator(questions, corpus, relevant, **options) if questions else None


class EmbeddingTrainer(Publishing, Stopping, SentenceTransformerTrainer):
    """Trains on plain sentences, or on questions with answers and any negatives or scores.

    `model` is the name or path of a plain encoder or a sentence-transformers model, or a loaded one. `teacher_model`
    may also be a cross-encoder, and may have any tokenizer and width. A `loss` of sentence-transformers' kind replaces
    ours, and any teacher then gives its labels.
    """

    def __init__(
        self,
        model: Source,
        args: EmbeddingConfig | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | None = None,
        *,
        teacher_model: Source | None = None,
        peft_config: PeftConfig | None = None,
        evaluator: Callable | None = None,
        loss: nn.Module | Callable[..., nn.Module] | None = None,
        **kwargs: Any,
    ) -> None:
        args = EmbeddingConfig.of(args)
        refuse_data_parallel(args)
        if student_is_sharded(args):
            raise ValueError("EmbeddingTrainer does not support a sharded student. Launch it with DDP.")
        entry = only_teacher(args, teacher_model)
        if entry and entry.model is model and isinstance(model, nn.Module):
            raise ValueError("The teacher is the student itself, so it can teach nothing. Give a copy.")
        names = [name_of(model), name_of(entry.model) if entry else ""]
        args.accelerator_config.dispatch_batches = False  # Batches hold text, which cannot be dispatched.
        set_seed(args.seed)
        with together():
            student = load_embedder(model, args)
            self.teacher = load_ranker(entry, args) if entry else None
        self.teacher_model = self.teacher.model if self.teacher else None
        if peft_config is not None:
            refuse_to_overwrite_base(args.output_dir, names[0])
            student.add_adapter(peft_config)
        parts, collator = _parts(train_dataset) + _parts(eval_dataset), None
        is_from_a_file = any(JSON_COLUMN in (getattr(part, "column_names", None) or ()) for part in parts)
        if loss is None or entry or args.dataset_columns or is_from_a_file:  # Otherwise the library reads the rows.
            columns = checked_columns(args.dataset_columns, PAIR_COLUMNS)
            train_dataset = prepare_pairs(train_dataset, "train", columns, reads_scores=entry is None)
            eval_dataset = prepare_pairs(eval_dataset, "eval", columns, reads_scores=entry is None)
            collator = self._ready_for(student, args, train_dataset, eval_dataset, loss is not None)
            own = loss if loss is None or isinstance(loss, nn.Module) else loss(student)
            loss = EmbeddingLoss(student, args, self.teacher, own)
            evaluator = evaluator or retrieval_evaluator(eval_dataset, args.per_device_eval_batch_size)
        super().__init__(student, args, train_dataset, eval_dataset, loss, evaluator, collator, **kwargs)
        self.loss_is_scaled_for_ga = False
        self._read_from, self._export = names, Export(names[0], names[1] or None)

    def _ready_for(
        self, student: Any, args: EmbeddingConfig, train: Rows, held_out: Rows, has_own_loss: bool
    ) -> PairCollator:
        if args.router_mapping:
            raise ValueError("Questions take the route `query`, and answers `document`. Leave out `router_mapping`.")
        give_prompts(student, args.prompts)
        if args.prompts and isinstance(self.teacher, Embedder) and not any(self.teacher.model.prompts.values()):
            note("`prompts` are the student's alone. For the teacher too, use a template in `dataset_columns`.")
        plain = [part for part in _parts(held_out) if "text" in head(part).features]
        if plain and not isinstance(self.teacher, Embedder):
            check_rows(plain[0], args, self.teacher, has_own_loss)
        tables = [head(part) for part in _parts(train)]
        for part in _parts(train):
            check_rows(part, args, self.teacher, has_own_loss)
        scores = [abs(x) for table in tables if "scores" in table.features for each in table["scores"] for x in each]
        has_pairs = any({"text", "scores"}.isdisjoint(table.features) for table in tables)
        facts = {"reranks": isinstance(self.teacher, Reranker), "is_contrastive": has_pairs and not has_own_loss}
        notes = unused_options(args, OF_A_CONFIG + WITHOUT_A_TEACHER * (not self.teacher and not scores))
        for message in notes + unused_options(args, FOR_EMBEDDINGS if tables else [], facts):
            note(message)
        sentences = [table["text"][:_FOR_THE_WIDTH] for table in tables if "text" in table.features]
        if sentences and isinstance(self.teacher, Embedder) and not has_own_loss:
            self.teacher.fit_width(Embedder(student, 1.0), sentences[0])
        tokenizer = student.tokenizer

        def longest(row: Cells) -> int:
            texts = list(as_columns(row, len(row.get("negatives", ()))).values())
            return max(map(len, tokenizer(texts, verbose=False)["input_ids"]))

        for split, rows in named_splits(train, held_out) if isinstance(tokenizer, PreTrainedTokenizerBase) else ():
            for part in _parts(rows):
                note_long_texts(part, split, longest, student.max_seq_length, "the student")
        are_similarities = scores and max(scores) <= 1 and not has_own_loss  # Others are taken for logits.
        if scores and not has_own_loss:
            scale = "similarities, and multiplied by `similarity_scale`" if are_similarities else "logits"
            note(f"The student learns from the rows' scores or margins, which are taken for {scale}.")
        return PairCollator(student, args.similarity_scale if are_similarities else 1.0)

    def get_batch_sampler(self, dataset: Rows, *args: Any, **kwargs: Any) -> BatchSampler | None:
        """The sampler that avoids duplicates compares whole cells, so it gets one for each text."""
        if isinstance(self.data_collator, PairCollator) and "no_duplicates" in str(self.args.batch_sampler).lower():
            most = max(map(len, dataset["negatives"])) if "negatives" in dataset.features else 0
            options = {"with_indices": True, "remove_columns": dataset.column_names}
            dataset = dataset.map(lambda row, index: as_columns(row, most, filler=f"\0{index}"), **options)
        return super().get_batch_sampler(dataset, *args, **kwargs)  # type: ignore[no-any-return]

    def add_model_card_callback(self, default_args_dict: dict[str, Any]) -> None:
        """It would collect training rows for the model's card."""

    def _teacher_settings(self) -> dict[str, str]:
        return loaded_teacher_settings(self.teacher_model)
