"""Distillation of a fine-tuned encoder with a head, from rows of text."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import set_seed
from transformers.utils import ModelOutput

from ..config.declaring import option
from ..config.options import DIVERGENCE, EncoderOptions, checked_columns
from ..config.plain_teachers import only_teacher
from ..config.teacher_entries import TeacherEntry
from ..core.distributed import together
from ..data.prepare import Rows, named_splits
from ..data.texts import Cells, head, note_long_texts
from ..encoders.classifier import COLUMNS, Classifier, have_same_tokens, label_loss, load_classifiers, prepare_texts
from ..encoders.tasks import TokenLabels
from ..models.loading.weights import loading_kwargs
from ..runs.publishing import Export
from .adaptor import AdaptorConfig, AdaptorTrainer


@dataclass
class ClassifierConfig(EncoderOptions, AdaptorConfig):
    """`AdaptorConfig`, with defaults for a small encoder."""

    divergence: str = option("forward_kl", DIVERGENCE)
    task_weight: float = option(1.0, "Weight of the loss on the rows' own labels.", 0)
    # transformers' own options, with other defaults. A resume compares them as it does in every trainer.
    train_sampling_strategy: str = option("group_by_length", "Like lengths need little padding.", on_resume="ignore")
    learning_rate: float = option(1e-4, "At its highest.", 0, on_resume="ignore")
    per_device_train_batch_size: int = option(16, "Rows in a micro-batch.", 1, on_resume="ignore")
    per_device_eval_batch_size: int = option(32, "The same in evaluation.", 1, on_resume="ignore")

    def _check(self) -> None:
        checked_columns(self.dataset_columns, COLUMNS)
        if self.remove_unused_columns:
            raise ValueError("`remove_unused_columns` would remove the text. Leave it out.")


def classifiers_of(args: ClassifierConfig, teacher: TeacherEntry | None, *students: str) -> list[Classifier]:
    """The teacher comes first."""
    if teacher is None or not all(isinstance(each, str | Path) for each in (teacher.model, *students)):
        raise ValueError(
            "Name the student, and a fine-tuned teacher in `teacher_model_name_or_path`. Its head says what the task "
            "is. For models that are loaded already, use `AdaptorTrainer`."
        )
    models = [(teacher.model, teacher.init_kwargs), *((name, args.model_init_kwargs) for name in students)]
    eager = {"attn_implementation": "eager"} if args.attention_weight else {}  # No other gives its maps.
    set_seed(args.seed)  # For a new head.
    named = [(str(name), eager | loading_kwargs(kwargs, args.trust_remote_code)) for name, kwargs in models]
    return load_classifiers(named, args.max_length)


@dataclass
class _Texts:
    """Keeps a batch's rows and offsets on the host."""

    rows: list[Cells]
    inputs: Any


class ClassifierTrainer(AdaptorTrainer):
    """`model` and `teacher_model` are names or paths. Rows have a `text`, and may have a `text_pair` and a `label`."""

    def __init__(
        self,
        model: str,
        args: ClassifierConfig | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | None = None,
        *,
        teacher_model: str | None = None,
        **kwargs: Any,
    ) -> None:
        args = ClassifierConfig.of(args)
        entry = only_teacher(args, teacher_model)
        with together():
            self.teacher, self.student = classifiers_of(args, entry, model)
        assert entry is not None
        self._entry, columns = replace(entry, model=self.teacher.model), checked_columns(args.dataset_columns, COLUMNS)
        if (args.hidden_weight or args.attention_weight) and not have_same_tokens(
            self.student.tokenizer, self.teacher.tokenizer
        ):
            raise ValueError(
                "`hidden_weight` and `attention_weight` need two models with one tokenizer. Set them to 0."
            )
        train = prepare_texts(train_dataset, "train", columns, self.teacher.task)
        held_out = prepare_texts(eval_dataset, "eval", columns, self.teacher.task)
        whose, shorter = min(
            ("the student", self.student), ("the teacher", self.teacher), key=lambda x: x[1].limit or 1e9
        )
        for split, rows in named_splits(train, held_out) if shorter.limit else ():
            note_long_texts(rows, split, shorter.length, shorter.limit or 0, whose)
        if train is not None and not (args.distill_weight or args.hidden_weight or any(head(train)["label"])):
            raise ValueError("No row has a label, so the loss would be 0. Raise `distill_weight`.")
        adaptors = {"adaptor": self._students_results, "teacher_adaptor": self._results_of}
        parts = {"processing_class": self.student.tokenizer, **adaptors, **kwargs}
        super().__init__(self.student.model, args, self._collate, train, held_out, **parts)
        self._read_from = [str(model), str(entry.model)]
        self._export = Export(str(model), str(entry.model), [self.teacher.task.metric, "agreement"])

    def _teacher_entries(self, args: AdaptorConfig, given: object) -> list[TeacherEntry]:
        return [self._entry]

    def _collate(self, rows: list[Cells]) -> dict[str, Any]:
        wanted = {"output_hidden_states": self.args.hidden_weight, "output_attentions": self.args.attention_weight}
        outputs, inputs = {name: True for name, weight in wanted.items() if weight}, self.student.tokenized(rows)
        own = {"student": {**inputs, **outputs}, "teacher": {**self.teacher.tokenized(rows), **outputs}}
        return own | {"texts": _Texts(rows, inputs)}

    def _results_of(self, batch: dict[str, Any], outputs: ModelOutput) -> dict[str, Any]:
        mask, task = batch["attention_mask"], self.student.task
        found = {"logits": task.logits(outputs, mask), "logits_mask": mask if isinstance(task, TokenLabels) else None}
        return found | {
            "hidden": outputs.get("hidden_states"),
            "attention": outputs.get("attentions"),
            "inputs_mask": mask,
        }

    def _students_results(self, batch: dict[str, Any], outputs: ModelOutput) -> dict[str, Any]:
        found, texts = self._results_of(batch, outputs), batch["texts"]
        return found | {"losses": label_loss(self.student.task, found["logits"], texts.rows, texts.inputs)}
