"""What is said about a data set before training: the rows that are cut or dropped, and the findings."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow.compute as pc
from datasets import Dataset, IterableDataset

from ..core.distributed import logger, note
from .encode.encoder import place_of
from .findings import CUT, Findings, reasons_to_leave_out
from .formats import PLACE_COLUMN, Item

FINDINGS = "gkd_plus_findings"  # A column with each tokenized row's, separated by zero bytes.
STREAM_ROWS = 2000  # So many rows of a stream are looked at before training.
_STREAM_TOKENS = 2_000_000


@dataclass
class Summary:
    split: str
    rows: int = 0
    cut_prompts: int = 0
    cut_answers: int = 0
    dropped: int = 0
    findings: Findings = field(default_factory=Findings)

    def add(self, row: Item, index: int, length: int) -> None:
        self.rows += 1
        self.cut_prompts += bool(row.get("cut_prompt"))
        self.cut_answers += bool(row.get("cut_answer"))
        self.dropped += not length
        if row.get(FINDINGS):
            self.findings.add(row[FINDINGS].split("\0"), place_of(row, index, f"{self.split} set"))

    @property
    def counts(self) -> str:
        return f"{self.cut_prompts:,} prompts cut, {self.cut_answers:,} answers cut, {self.dropped:,} rows dropped."

    def report(self, rows: str = "rows") -> None:
        """A clean data set gives no warning."""
        say = note if self.cut_prompts or self.cut_answers or self.dropped else logger.info
        say(f"{self.split} set: {self.rows:,} {rows}, {self.counts}")
        for message in self.findings.messages(self.split):
            note(message)

    def refuse_if_empty(self, prompt_room: int) -> None:
        if self.dropped < self.rows:
            return
        if reasons := reasons_to_leave_out(self.findings.counts):
            only = Findings(Counter({each: self.findings.counts[each] for each in reasons}), self.findings.first_places)
            raise ValueError(f"No row can be used as it is written. {' '.join(only.messages(self.split))}")
        raise ValueError(
            f"All {self.rows} rows of the {self.split} set are blank, have only answers with `weight: 0`, or have "
            f"a chat template that alone exceeds the prompt budget of {prompt_room} tokens. For the last, raise "
            "`max_length` or `max_prompt_length`."
        )


def summarized(tokenized: Dataset, split: str) -> Summary:
    summary = Summary(split)
    names = [name for name in ("cut_prompt", "cut_answer", FINDINGS, PLACE_COLUMN) if name in tokenized.column_names]
    for table in tokenized.select_columns(["input_ids", *names]).with_format("arrow").iter(1000):
        lengths = pc.list_value_length(table["input_ids"]).to_pylist()
        for row, length in zip(table.select(names).to_pylist(), lengths, strict=True):
            summary.add(row, summary.rows, length)
    return summary


def reporting_stream(tokenized: IterableDataset, split: str) -> IterableDataset:
    """Reports on the stream's first rows now, and later on the first row that has each other finding."""
    summary = Summary(split)
    for index, row in enumerate(_opening(tokenized)):
        summary.add(row, index, len(row["input_ids"]))
    summary.report("rows read ahead")
    if summary.rows < STREAM_ROWS and reasons_to_leave_out(summary.findings.counts):
        summary.refuse_if_empty(0)
    reported = {*summary.findings.counts, *([CUT] if summary.cut_prompts or summary.cut_answers else [])}
    return tokenized.map(_LaterFindings(split, reported), with_indices=True)


def _opening(tokenized: IterableDataset) -> Iterator[Item]:
    tokens = 0
    for row in tokenized.take(STREAM_ROWS):
        yield row
        if (tokens := tokens + len(row["input_ids"])) > _STREAM_TOKENS:
            return


@dataclass
class _LaterFindings:
    split: str
    reported: set[str]

    def __call__(self, row: Item, index: int) -> dict[str, object]:
        later = Findings()
        found = {*row[FINDINGS].split("\0"), CUT if row["cut_prompt"] or row["cut_answer"] else ""}
        later.add(found - {"", *self.reported}, place_of(row, index, f"{self.split} set"))
        self.reported |= set(later.counts)
        for message in later.messages(self.split):
            note(message)
        return {}
