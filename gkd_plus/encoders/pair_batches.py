"""Hands our rows to sentence-transformers' collator, and refuses rows that could teach nothing."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.data_collator import SentenceTransformerDataCollator
from transformers import TrainingArguments

from ..config.declaring import refuse_first
from ..core.distributed import world_size
from ..data.pairs import NAMES, NEGATIVE, SENTENCE
from ..data.prepare import Rows
from ..data.texts import Cells, head
from .embedders import Embedder, Ranker

_PROMPT_NAMES = dict.fromkeys(NAMES["question"], "query") | dict.fromkeys(NAMES["answer"], "document")


def as_columns(row: Cells, negatives: int, filler: str | None = None) -> Cells:
    """With so many columns of negatives. A row that has fewer gets the `filler`."""
    texts = {name: row[name] for name in ("text", "question", "answer") if name in row}
    numbered = zip_longest(range(1, negatives + 1), row.get("negatives", ()), fillvalue=filler)
    return texts | {f"negative_{number}": text for number, text in numbered}


def give_prompts(model: SentenceTransformer, prompts: Any) -> None:
    """They are saved with the student, so that `encode_query` and `encode_document` use them."""
    prompts = dict.fromkeys(("query", "document", "text"), prompts) if isinstance(prompts, str) else prompts or {}
    for column, prompt in prompts.items():
        name = "text" if column in SENTENCE else "document" if NEGATIVE.fullmatch(column) else _PROMPT_NAMES.get(column)
        if name is None or not isinstance(prompt, str):
            raise ValueError(f"`prompts` has {column!r}. Give a text for any of `question`, `answer` and `text`.")
        model.prompts[name] = prompt
        model.default_prompt_name = name if name == "text" else model.default_prompt_name


@dataclass
class PairCollator:
    model: SentenceTransformer
    score_scale: float  # Stored scores are multiplied by it.
    valid_label_columns = ("scores",)

    def __call__(self, rows: list[Cells]) -> Cells:
        table = [as_columns(row, max(len(each.get("negatives", ())) for each in rows)) for row in rows]
        roles = {name: "query" if name == "question" else "document" for name in table[0] if name != "text"}
        prompts = {name: self.model.prompts.get(roles.get(name, self.model.default_prompt_name)) for name in table[0]}
        for columns, row in zip(table, rows, strict=True) if "scores" in rows[0] else ():
            scores = [self.score_scale * score for score in row["scores"]]
            columns["label"] = scores if scores[1:] else scores[0]
        return SentenceTransformerDataCollator(self._preprocess, ["label"], roles, prompts)(table)  # type: ignore[no-any-return]

    def _preprocess(self, texts: list[str | None], **options: Any) -> Cells:
        return {**self.model.preprocess([text for text in texts if text is not None], **options), "texts": texts}


def check_rows(rows: Rows, args: TrainingArguments, teacher: Ranker | None, has_own_loss: bool) -> None:
    some, step_rows = head(rows), args.per_device_train_batch_size * world_size()
    if args.dataloader_drop_last and some is rows and len(rows) < step_rows:
        raise ValueError(f"{len(rows)} rows do not fill one batch of {step_rows}. Lower the batch size.")
    if "text" in some.features:
        if not isinstance(teacher, Embedder) and (teacher or not has_own_loss):
            raise ValueError(
                "Plain sentences need an embedding model as the teacher. With a cross-encoder or no teacher, give "
                "rows a `question` and an `answer`, or name those in `dataset_columns`."
            )
        return refuse_first({"The loss would be 0. Raise `distill_weight`.": not (args.distill_weight or has_own_loss)})
    scores = list(some["scores"]) if "scores" in some.features else []
    shapes = {(len(x), len(y)) for x, y in zip_longest(some["negatives"], scores, fillvalue=())}
    is_judged_by_batch = not has_own_loss and not any(negatives for negatives, _ in shapes)
    alike = {tuple(each) for each in scores} if scores else min(set(some["question"]), set(some["answer"]), key=len)
    refusals = {
        "With scores or your own `loss`, all rows need as many negatives and scores. Even them out.": len(shapes) > 1
        and (scores or has_own_loss),
        "These rows have no negatives, so each is compared with the others of its batch, and in a batch of 1 the loss "
        "is 0. Raise `per_device_train_batch_size`.": is_judged_by_batch
        and (args.per_device_train_batch_size if scores else step_rows) == 1,
        "These rows have no negatives, and all have one question, answer or score, so the loss would be 0. Add "
        "negatives or other rows, or drop the column of scores.": is_judged_by_batch and len(alike) == 1,
        "There is nothing to optimise. Raise `ce_weight`, or give a teacher and a `distill_weight`.": not has_own_loss
        and not (args.distill_weight if scores else args.ce_weight or (teacher and args.distill_weight)),
    }
    refuse_first(refusals)
