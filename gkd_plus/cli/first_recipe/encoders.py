"""The recipe for a classifier or an embedding model."""

import math
from typing import Any

from ...config.options import checked_columns
from ...data.formats import unpack
from ...data.pairs import NAMES, PAIR_COLUMNS, SENTENCE, prepare_pairs
from ...data.sources import has_splits, load_source
from ...encoders.classifier import COLUMNS, TEXT, prepare_texts, task_for
from ...models.loading.compatibility import describe
from ...models.loading.hub import find_file
from ...models.loading.kinds import head_of
from .columns import guessed_columns

Line = tuple[str, object, str]  # A key, its value, and why.
_BATCH, _ENOUGH_STEPS = 16, 500


def _guessed(job: str, cells: list[dict[str, Any]]) -> dict[str, str] | None:
    """A value for `dataset_columns`, where the columns have no names that the job knows."""
    names = {name for row in cells for name in row}
    if len(names) < 2 or names.intersection(TEXT if job == "classifier" else (*SENTENCE, *NAMES["question"])):
        return {"answer": "context"} if job == "embedding" and {"question", "context"} <= names else None
    guessed = guessed_columns(cells) or {}
    if "\n" in guessed.get("question", "\n"):
        raise ValueError(f"Say which of the columns {sorted(names)} hold the texts, with `--dataset_columns`.")
    label = {"label": guessed["answer"]} if job == "classifier" and "answer" in guessed else {}
    return {"text": guessed["question"]} | label


def encoder_lines(job: str, teacher: str, source: str, given: Any) -> list[Line]:
    """All but the names of the models, the data and the folder. A bad row is refused here already."""
    if (rows := load_source(source, "train")) is None:
        raise ValueError(f"{source} has no split `train`. Give one of its files instead.")
    known, cells = COLUMNS if job == "classifier" else PAIR_COLUMNS, list(map(unpack, rows.take(min(1000, len(rows)))))
    columns = checked_columns(given, known) or _guessed(job, cells)
    is_cross_encoder = (
        job == "embedding" and find_file(teacher, "config.json", None) and head_of(describe(teacher, None).config)
    )
    if job == "classifier":
        prepare_texts(rows, "train", columns, task_for(teacher, None))
    elif "text" in prepare_pairs(rows, "train", columns, reads_scores=False).features and is_cross_encoder:
        raise ValueError("Plain sentences need an embedding model as the teacher, and this one has a head.")
    epochs = min(8, math.ceil(_ENOUGH_STEPS * _BATCH / len(rows)))
    lines: list[Line] = [("dataset_columns", columns, "Check that these are the right ones.")] if columns else []
    if not (has_splits(source) and load_source(source, "test")) and len(rows) >= 10:
        lines.append(("test_split_size", min(1000, max(2, len(rows) // 10)), "So many rows are held out."))
    if is_cross_encoder:
        lines += [
            ("divergence", "forward_kl", ""),
            ("distill_temperature", 4.0, "A cross-encoder's scores lie far apart."),
        ]
    lines += [("learning_rate", 1e-4 if job == "classifier" else 2e-4, ""), ("per_device_train_batch_size", _BATCH, "")]
    return [*lines, ("num_train_epochs", epochs, f"About {epochs * len(rows) // _BATCH:,} steps.")]
