"""Several updates on each rollout. The loader gives each step's rows that many times."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ..config.plan import Plan
from ..config.specs import Loaded, RolloutSpec
from ..core.distributed import any_rank, note, together
from ..core.formats import read_versioned, versioned
from ..data.encode.episodes import OBSERVATION, TURNS
from ..terms.sampled_tokens import SampledTokensTerm
from ..types import SAMPLING_LOG_PROBS, Rollout, Row
from .order import in_order, real_rows, with_rows

FILE = "gkd_plus_rollout.json"
_FIELDS = ("input_ids", "labels", "prompt", "source", "per_token")


@dataclass
class ReusedRollout:
    """`log_probs` gives those that the student has found for its samples since the last call."""

    inner: Rollout
    updates: int
    log_probs: Callable[[], list[tuple[Row, list[float]]]]
    _step: int = -1
    _kept: list[list[Row]] = field(default_factory=list)
    _asked: list[list[int]] = field(default_factory=list)  # The prompts of the real rows, as the loader gave them.
    _stored: list[dict[str, Any]] = field(default_factory=list)  # From a checkpoint, for all ranks.

    def ends_rollout(self) -> bool:
        """Whether the latest step is its rollout's last."""
        return (self._step + 1) % self.updates == 0

    def rows(self, batches: Sequence[list[Row]], step: int) -> list[list[Row]]:
        self._note_log_probs()
        if step % self.updates == 0 or step != self._step + 1 or not self._kept:
            restored = self._restored(batches) if step % self.updates else None
            self._kept = restored or self.inner.rows(batches, step)
            self._asked, self._stored = [row.prompt for row in real_rows(batches)], []
        self._step = step
        return self._kept

    def _note_log_probs(self) -> None:
        found = {_key(row): values for row, values in self.log_probs() if row.source == "student"}
        rows = [
            row.with_per_token(SAMPLING_LOG_PROBS, found[_key(row)])
            if row.source == "student" and _key(row) in found
            else row
            for row in real_rows(self._kept)
        ]
        self._kept = with_rows(self._kept, rows)

    def _restored(self, batches: Sequence[list[Row]]) -> list[list[Row]] | None:
        rows = real_rows(batches)
        asked, places = in_order(batches, [row.prompt for row in rows])
        if any_rank(asked != [each["asked"] for each in self._stored]):
            note("The checkpoint holds no rollout of this step's rows, so they are sampled again.")
            return None
        stored = [self._stored[place] for place in places]
        rows = [
            replace(row, **{name: each[name] for name in _FIELDS}, columns={**row.columns, **each["columns"]})
            for row, each in zip(rows, stored, strict=True)
        ]
        return with_rows(batches, rows)

    def save(self, checkpoint: Path, steps_done: int, write: bool) -> None:
        """Only in the middle of a rollout is there anything to keep. All ranks must call this."""
        if steps_done % self.updates == 0:
            return
        self._note_log_probs()
        own = [
            {name: getattr(row, name) for name in _FIELDS}
            | {
                "asked": asked,
                "columns": {name: row.columns[name] for name in (OBSERVATION, TURNS) if name in row.columns},
            }
            for row, asked in zip(real_rows(self._kept), self._asked, strict=True)
        ]
        rows = in_order(self._kept, own)[0] or self._stored
        with together():
            if write:
                (checkpoint / FILE).write_text(versioned({"rows": rows}))

    def load(self, checkpoint: Path) -> None:
        self._kept, self._asked, self._stored = [], [], []
        with together():
            if stored := read_versioned(checkpoint / FILE):
                self._stored = stored["rows"]


def _key(row: Row) -> tuple[tuple[int, ...], tuple[int, ...], bytes]:
    return tuple(row.input_ids), tuple(row.labels), row.image_key


class ReusedSpec(RolloutSpec):
    @classmethod
    def read(cls, plan: Plan) -> Iterator[Self]:
        if plan.options.num_iterations > 1:
            plan.options.disable_dropout = True  # Dropout would count as drift from the samples.
            yield cls()

    def build(self, inner: Rollout, plan: Plan, loaded: Loaded) -> ReusedRollout:
        return ReusedRollout(inner, plan.options.num_iterations, loaded.all_of(SampledTokensTerm)[0].take)
