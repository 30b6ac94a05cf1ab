"""The recipe for a classifier or an embedding model."""

import math
from typing import Any

from ...config.options import checked_columns
from ...data.formats import unpack
from ...data.pairs import NAMES, SENTENCE, prepare_pairs
from ...data.sources import has_splits, load_source
from ...encoders.classifier import TEXT, prepare_texts
from ...encoders.tasks import task_of
from ...models.loading.compatibility import describe
from ...models.loading.hub import find_file
from ...models.loading.kinds import head_of
from .columns import guessed_columns

Line = tuple[str, object, str]  # A key, its value, and why.
_BATCH, _ENOUGH_STEPS = 16, 500


def encoder_lines(job: str, teacher: str, source: str, given: Any) -> list[Line]:
    """All but the names of the models, the data and the folder. A bad row is refused here already."""
    if (rows := load_source(source, "train")) is None:
        raise ValueError(f"{source} has no split `train`. Give one of its files instead.")
    cells = [unpack(row) for row in rows.take(min(1000, len(rows)))]
    names, columns = {name for row in cells for name in row}, given
    if (
        not given
        and len(names) > 1
        and names.isdisjoint(TEXT if job == "classifier" else (*SENTENCE, *NAMES["question"]))
    ):
        guessed = guessed_columns(cells) or {}
        columns = {"text": guessed["question"]} if guessed else None
        columns = columns and columns | (
            {"label": guessed["answer"]} if job == "classifier" and "answer" in guessed else {}
        )
    elif not given and job == "embedding" and "context" in names:
        columns = {"answer": "context"}
    if job == "classifier":
        config = describe(teacher, None).config
        prepare_texts(rows, "train", checked_columns(columns, ["text", "text_pair", "label"]), task_of(config)(config))
    else:
        prepare_pairs(rows, "train", columns, reads_scores=False)
    epochs = min(8, math.ceil(_ENOUGH_STEPS * _BATCH / len(rows)))
    lines: list[Line] = [("dataset_columns", columns, "Check that these are the right ones.")] if columns else []
    if not (has_splits(source) and load_source(source, "test")) and len(rows) >= 10:
        lines.append(("test_split_size", min(1000, len(rows) // 10), "So many rows are held out."))
    if job == "embedding" and find_file(teacher, "config.json", None) and head_of(describe(teacher, None).config):
        lines += [
            ("divergence", "forward_kl", ""),
            ("distill_temperature", 4.0, "A cross-encoder's scores lie far apart."),
        ]
    lines += [("learning_rate", 1e-4 if job == "classifier" else 2e-4, ""), ("per_device_train_batch_size", _BATCH, "")]
    return [*lines, ("num_train_epochs", epochs, f"About {epochs * len(rows) // _BATCH:,} steps.")]
