"""Regroups a step's rows by their tokens, into the same number of micro-batches on every rank."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ..core.distributed import any_rank, gathered, note, together
from ..core.formats import read_versioned, versioned
from ..data.batching.grouping import fewest_groups, group_by_length, loose_rows
from ..layouts.padding_free import surely_padding_free
from ..types import Layout, Row

FILE = "gkd_plus_micro_batches.json"


@dataclass(frozen=True)
class TokenLimits:
    micro_batch: int
    teacher: int  # In one of its calls.


@dataclass
class ByTokens:
    """With `measure`, the `limits` are found from the first step's longest row, unless a checkpoint has them."""

    limits: TokenLimits | None
    measure: Callable[[Row], TokenLimits] | None = None
    _has_told: bool = False

    def __call__(self, batches: Sequence[list[Row]], layout: Layout) -> list[list[Row]]:
        loose = loose_rows(batches)
        if any_rank(loose is None) or loose is None:
            if not self._has_told:
                note("`micro_batch_tokens` leaves these batches as they are, since their collator laid them out.")
            self._has_told = True
            return list(batches)
        rows = [row for row in loose if row.source != "filler"] or loose[:1]
        if self.limits is None:
            self.limits = self._measured(max(rows, key=lambda row: row.size))
        padded = not surely_padding_free(layout)
        count = max(gathered([fewest_groups(rows, self.limits.micro_batch * rows[0].shared_by, padded)]))
        groups = group_by_length(rows, min(count, len(rows)), padded)
        return groups + [[groups[-1][-1].as_filler()] for _ in range(count - len(groups))]

    def _measured(self, longest: Row) -> TokenLimits:
        assert self.measure is not None
        limits = self.measure(longest)
        note(f"`micro_batch_tokens: auto` chose {limits.micro_batch:,} tokens for a micro-batch.")
        if limits.micro_batch * longest.shared_by < longest.size:
            note(
                f"That is less than a row of {longest.size:,}, so rows run alone and memory may still run out. To make "
                "room, turn `activation_checkpointing` on, use LoRA, or shard a model. A number overrides `auto`."
            )
        return limits

    def save(self, checkpoint: Path, write: bool) -> None:
        """Free memory differs after a resume, and other micro-batches would round differently."""
        with together():
            if write and self.measure is not None and self.limits is not None:
                checkpoint.mkdir(parents=True, exist_ok=True)
                (checkpoint / FILE).write_text(versioned({"tokens": asdict(self.limits)}))

    def load(self, checkpoint: Path) -> None:
        found = []
        with together():
            if self.measure is not None and (stored := read_versioned(checkpoint / FILE)):
                found.append(TokenLimits(**stored["tokens"]))
        if found := gathered(found):
            self.limits = found[0]
            note(f"`micro_batch_tokens: auto` keeps the checkpoint's {self.limits.micro_batch:,} tokens.")
