"""One batch and one mask for both models."""

from collections.abc import Mapping, Sequence
from typing import Any

from .encoding import CausalEncoder, Encoder
from .layouts import Batch, CausalLayout, Row
from .lengths import Budget


def pad_id(tokenizer: Any) -> int:
    """Padding is masked by position and never by id, so any token will do."""
    return next(i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if i is not None)


class RowCollator:
    """Pads prepared rows, and encodes any others first."""

    def __init__(self, encoder: Encoder, layout: CausalLayout) -> None:
        self.encoder, self.layout, self.tokenizer = encoder, layout, encoder.tokenizer

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        if not all("prompt_ids" in row for row in rows):
            rows = [vars(encoded) for encoded in self.encoder(rows, range(len(rows)))]
        for index, row in enumerate(rows):
            if not len(row["input_ids"]):
                raise ValueError(f"Row {index} of the batch is blank, or `max_length` is too small for its template.")
        keys = ("input_ids", "labels", "prompt_ids")
        return self.layout.batch([Row(*(list(row[key]) for key in keys)) for row in rows])  # type: ignore[arg-type]


class AlignmentCollator(RowCollator):
    """Collates rows of any supported format into one batch for the student and the teacher.

    The batch has right-padded `input_ids`, `attention_mask` and `labels` (-100 where there is no loss), whatever the
    tokenizer's padding side, and left-padded `prompts` and `prompt_attention_mask` to generate from.

    Args:
        max_length: the most tokens in a row. A longer answer is cut, with no EOS at the cut.
        max_prompt_length: the most tokens in a prompt. By default what the answer leaves, and at least half the row.
        loss_on: `all_turns` or `last_turn`.
        dataset_columns: maps standard column names to the rows' own.
    """

    def __init__(
        self,
        tokenizer: Any,
        max_length: int | None = 1024,
        max_prompt_length: int | None = None,
        loss_on: str = "all_turns",
        dataset_columns: Mapping[str, str] | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> None:
        encoder = CausalEncoder(tokenizer, Budget(max_length, max_prompt_length), dataset_columns, loss_on=loss_on)
        super().__init__(encoder, CausalLayout(pad_id(tokenizer), pad_to_multiple_of))

    def from_completions(self, prompts: Sequence[Sequence[int]], completions: Sequence[Sequence[int]]) -> Batch:
        """The batch that supervises each completion after its prompt. Both are unpadded token ids."""
        pairs = zip(prompts, completions, strict=True)
        return self.layout.batch([self.layout.completed(list(prompt), list(new)) for prompt, new in pairs])
