"""What is asked of a teacher for each row, and what is written for each answer."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from ..data.encode.encoder import naming, place_of
from ..data.findings import UNUSED, finding
from ..data.formats import BESIDE_TURNS, FORMATS, cells_of, read_example, unpack
from ..data.messages import Message, RowError
from ..data.prepare import Rows


@dataclass(frozen=True)
class Question:
    key: str  # From what is asked, so that rows may be added, removed and reordered between runs.
    place: str
    turns: list[Message]  # Without the row's own last answer.
    template_kwargs: dict[str, Any]  # With any `tools`.
    reference: str | None
    cells: dict[str, Any]
    kept: dict[str, Any]  # The cells that are not part of the conversation.

    def answered(self, answer: Message) -> dict[str, Any]:
        options, own = dict(self.template_kwargs), "own_answer" if "reference" in self.kept else "reference"
        beside = {"tools": options.pop("tools", None), "chat_template_kwargs": options, own: self.reference}
        return {"messages": [*self.turns, answer], **{name: x for name, x in beside.items() if x}, **self.kept}


@dataclass(frozen=True)
class Answer:
    message: Message
    finished: bool  # False if it ran out of tokens.


def questions(dataset: Rows, columns: Mapping[str, str] | None, samples: int) -> Iterator[Question]:
    """Each row gives `samples` of them. Blank rows give none."""
    seen: Counter[str] = Counter()
    for index, row in enumerate(dataset):
        with naming(row, index, "data"):
            if (example := read_example(row, columns)) is None:
                continue
            if example.prompt is not None:  # As a user's turn, so that the row's `system` and `tools` apply.
                chat = {"question": example.prompt, "answer": example.completion}
                beside = {name: cell for name, cell in unpack(row, columns).items() if name in BESIDE_TURNS}
                example = replace(read_example(chat | beside) or example, format=example.format)
            if example.messages is None:
                raise RowError("it has no prompt. Give it `messages`, a `prompt` or a `question`.")
        turns = list(example.messages)
        while turns[-1]["role"] == "assistant":
            turns.pop()
        asked = xxhash.xxh3_128_hexdigest(json.dumps([turns, example.template_kwargs], sort_keys=True).encode())
        seen[asked] += 1
        used = {name for name in BESIDE_TURNS if finding(UNUSED, f"the column `{name}`") not in example.findings}
        cells, used = cells_of(row), used | {"messages", *FORMATS[example.format]}
        kept = {name: cell for name, cell in cells.items() if name.strip().lower() not in used}
        for number in range(samples):
            key, place = f"{asked}-{seen[asked]}-{number}", place_of(row, index, "data")
            yield Question(key, place, turns, example.template_kwargs, example.answer, cells, kept)
