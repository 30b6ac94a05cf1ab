"""From a data set's items to rows, and to one padded batch for users' own loops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from ...types import Row
from ..encode.causal import CausalEncoder
from ..encode.encoder import Encoder
from ..encode.lengths import Budget
from ..findings import reasons_to_leave_out
from ..formats import FOLDER_COLUMN, Item, cells_of
from ..prepare import encoded_item, own_cells
from .batches import CausalBatches, Tensors


def pad_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """Padding is masked by position and never by id, so any token will do."""
    return next(i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if i is not None)


class RowCollator:
    """Takes prepared items as they are, and encodes any others first."""

    def __init__(self, encoder: Encoder, batches: CausalBatches) -> None:
        self.encoder, self.batches, self.tokenizer = encoder, batches, encoder.tokenizer

    def __call__(self, rows: Sequence[Item]) -> dict[str, Any]:
        return self.batches.padded(self.rows(rows))

    def rows(self, items: Sequence[Item]) -> list[Row]:
        if all("prompt_ids" in item for item in items):
            encoded, columns = [encoded_item(item) for item in items], [own_cells(item) for item in items]
        else:
            encoded, columns = self.encoder(items, range(len(items))), [cells_of(item) for item in items]
        rows = []
        for index, (each, cells, item) in enumerate(zip(encoded, columns, items, strict=True)):
            if not each.input_ids:
                reasons = [reason.partition(":")[2] for reason in reasons_to_leave_out(each.findings)]
                why = min(reasons, default="they are blank, or `max_length` is too small for their template.")
                raise ValueError(f"Cannot use rows such as row {index} of the batch, since {why}")
            row = self.batches.row(each.input_ids, each.labels, each.prompt_ids)
            with_folder = cells | {FOLDER_COLUMN: item.get(FOLDER_COLUMN)}
            images = self.encoder.images_of(with_folder)  # A teacher that reads them again needs the folder too.
            rows.append(replace(row, columns=with_folder if images else cells, per_token=each.per_token, images=images))
        return rows


@dataclass(frozen=True)
class RowReader:
    """Reads items as rows through any collator. Ours is not asked to pad them."""

    collator: Callable[[list[Item]], Tensors]
    batches: CausalBatches

    def __call__(self, items: list[Item]) -> list[Row]:
        if isinstance(self.collator, RowCollator) and type(self.collator).__call__ is RowCollator.__call__:
            return self.collator.rows(items)
        rows = self.batches.rows(self.collator(items))
        if len(rows) != len(items):
            return rows
        return [_with_cells(row, item) for row, item in zip(rows, items, strict=True)]


def _with_cells(row: Row, item: Item) -> Row:
    """A collator may reorder or join its items, so a row gets an item's cells only if it has that item's tokens."""
    ids = item.get("input_ids") if isinstance(item, Mapping) else None
    if ids is None or (ids.tolist() if hasattr(ids, "tolist") else ids) != row.input_ids:
        return row
    return replace(row, columns={**item, **cells_of(item), **row.columns})


class AlignmentCollator(RowCollator):
    """Collates rows of any supported format into one batch for the student and the teacher.

    The batch has right-padded `input_ids`, `attention_mask` and `labels` (-100 where there is no loss), whatever the
    tokenizer's padding side, and left-padded `prompts` and `prompt_attention_mask` to generate from.

    Args:
        max_length: the most tokens in a row. A longer answer is cut, with no EOS at the cut. By default nothing is.
        max_prompt_length: the most tokens in a prompt. By default what the answer leaves, and at least half the row.
        loss_on: `all_turns` or `last_turn`.
        dataset_columns: maps standard column names to the rows' own.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int | None = None,
        max_prompt_length: int | None = None,
        loss_on: str = "all_turns",
        dataset_columns: Mapping[str, str] | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> None:
        encoder = CausalEncoder(tokenizer, Budget(max_length, max_prompt_length), dataset_columns, loss_on=loss_on)
        super().__init__(encoder, CausalBatches(pad_id(tokenizer), pad_to_multiple_of))

    def from_completions(
        self, prompts: Sequence[Sequence[int]], completions: Sequence[Sequence[int]]
    ) -> dict[str, Any]:
        """The batch that supervises each completion after its prompt. Both are unpadded token ids."""
        pairs = zip(prompts, completions, strict=True)
        return self.batches.padded([Row([], [], list(prompt)).completed(list(new), "student") for prompt, new in pairs])
