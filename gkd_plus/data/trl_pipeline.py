"""Runs TRL's SFT pipeline in two halves, to see between them what it does to each row."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from datasets import IterableDataset
from transformers import PreTrainedTokenizerBase, TrainingArguments

from .._compat import shadowed
from ..distributed import main_first
from ..losses.functional import IGNORE
from .audit import audit, is_untemplated
from .chat import Chat
from .dialect import Dialect, dialect_of
from .encoding import has_unknown_token
from .findings import UNKNOWN, UNTEMPLATED, UNUSED, finding
from .formats import JSON_COLUMN, Item, read_example
from .messages import is_masked
from .prepare import Rows, rows_at_once
from .summary import FINDINGS, reporting_stream, summarized
from .trl_rows import to_trl_format, trls_columns

_REPORTED = [FINDINGS, "cut_answer"]


def prepared_for_sft(
    dataset: Rows,
    split: str,
    tokenizer: PreTrainedTokenizerBase,
    template: str | None,
    args: TrainingArguments,
    packing: bool,
    trls: Callable[[Rows, bool], Rows],
    formatted: bool = False,
) -> Rows:
    """`trls(dataset, packing)` is TRL's own preparation. Rows that are `formatted` go through a user's function."""
    dialect = Dialect()
    if not formatted and (template or tokenizer.chat_template):
        own = dialect_of(tokenizer, template)
        dialect = Dialect(own.parts, own.json_arguments)
    if not formatted and (split != "train" or dialect != Dialect()):
        spelling = None if dialect == Dialect() else dialect
        dataset = to_trl_format(dataset, split, args.dataset_columns, args.dataset_text_field, spelling)
    given_as_ids = "input_ids" in next(iter(dataset), {})
    with shadowed(args, "max_length", None), shadowed(args, "shuffle_dataset", False):
        dataset = trls(dataset, False)
    # Best-fit packing cuts a long row too. The other strategies split it.
    limit = None if packing and args.packing_strategy != "bfd" else args.max_length
    look = _Look(
        tokenizer, template, dialect, args.dataset_columns, args.dataset_text_field, limit, given_as_ids, formatted
    )

    def report() -> Rows:
        if isinstance(dataset, IterableDataset):
            return reporting_stream(dataset.map(look), split).remove_columns(_REPORTED)
        looked = dataset.map(look, writer_batch_size=rows_at_once(dataset), desc=f"Checking {split}")
        summary = summarized(looked, split)
        if limit is not None and not packing:
            kept = slice(-limit, None) if args.truncation_mode == "keep_end" else slice(limit)
            summary.dropped = sum(all(y == IGNORE for y in labels[kept]) for labels in looked["labels"])
        summary.report()
        return looked.remove_columns(_REPORTED)

    return trls(main_first(report), packing)


@dataclass
class _Look:
    """Adds a tokenized row's findings, and takes out a BOS or EOS that TRL has added to a text that had one."""

    tokenizer: PreTrainedTokenizerBase
    template: str | None
    dialect: Dialect
    columns: Mapping[str, str] | None
    text_field: str
    limit: int | None
    given_as_ids: bool
    formatted: bool

    def __call__(self, row: Item) -> dict[str, Any]:
        ids, labels, found = list(row["input_ids"]), list(row["labels"]), set()
        if not self.given_as_ids:
            if len(ids) > 1 and ids[0] == ids[1] == self.tokenizer.bos_token_id:
                ids, labels = ids[1:], labels[1:]
            if not row.get("messages") and self._ends_twice(ids):
                ids, labels = ids[:-1], labels[:-1]
        if not self.given_as_ids and not self.formatted:
            with suppress(ValueError):  # TRL has read it, although we would not.
                found |= self._findings(row, ids)
        result = {} if self.given_as_ids else {"input_ids": ids, "labels": labels}
        return result | {FINDINGS: "\0".join(sorted(found)), "cut_answer": len(ids) > (self.limit or len(ids))}

    def _ends_twice(self, ids: list[int]) -> bool:
        eos = self.tokenizer.eos_token
        return (
            bool(eos)
            and ids[-1:] == [self.tokenizer.eos_token_id]
            and self.tokenizer.decode(ids[-4:-1]).rstrip().endswith(eos)
        )

    def _findings(self, row: Item, ids: list[int]) -> set[str]:
        if row.get(JSON_COLUMN):
            example = read_example(row, self.columns, self.text_field)
        else:
            cells = {name: cell for name, cell in row.items() if name not in ("input_ids", "labels")}
            # TRL reads neither a `system` column nor OpenAI's `functions`.
            cells = {
                f"{name} (not read by SFT)" if name in ("system", "functions") else name: cell
                for name, cell in cells.items()
            }
            example = read_example(cells, trls_columns(cells, self.text_field), self.text_field)
        if example is None:
            return set()
        found, text = set(example.findings), example.text or (example.prompt or "") + (example.completion or "")
        if example.messages is not None:
            kwargs = example.template_kwargs | ({"chat_template": self.template} if self.template else {})
            chat = Chat(self.tokenizer, example.messages, kwargs, self.dialect)
            found, text = found | audit(chat), chat.text
            if any(map(is_masked, example.messages)):
                found.add(finding(UNUSED, "a turn's `weight: 0` or `loss: false`, which only GKDTrainer obeys"))
        elif is_untemplated(example, self.tokenizer):
            found.add(UNTEMPLATED)
        return found | ({UNKNOWN} if has_unknown_token(self.tokenizer, text, ids) else set())
