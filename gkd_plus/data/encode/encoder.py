"""Turns rows into token ids, labels and a prompt to generate from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from transformers import PreTrainedTokenizerBase

from ...losses.functional import IGNORE
from ...vision.pictures import Picture
from ..findings import LEFT_OUT, UNKNOWN, UNUSED, finding, reasons_to_leave_out
from ..formats import PLACE_COLUMN, Example, Item, read_example
from ..messages import RowError
from .chat import Chat, Span
from .episodes import TemplateDefaults
from .lengths import Budget

_TOKENIZED_AT_ONCE = 300_000  # Bytes of text. While it is tokenized, each takes about a hundred of memory.
_UNKNOWN_TARGET = finding(
    LEFT_OUT, "the tokenizer has no token for some characters of their answers. Replace those, or add tokens for them."
)


@dataclass
class Encoded:
    """A row with no `input_ids` is one to drop."""

    input_ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    prompt_ids: list[int] = field(default_factory=list)
    cut_prompt: bool = False
    cut_answer: bool = False
    format: str = ""
    per_token: dict[str, list[float]] = field(default_factory=dict)
    findings: set[str] = field(default_factory=set)


def too_long(limit: int, option: str = "`max_length`") -> Encoded:
    why = f"they need more than the {limit:,} tokens that fit. Shorten them, or set {option} to have them cut."
    return Encoded(findings={finding(LEFT_OUT, why)})


@contextmanager
def naming(row: object, index: int, split: str) -> Iterator[None]:
    """Put the row's place in front of any complaint about it."""
    try:
        yield
    except ValueError as error:
        raise RowError(f"Cannot use {place_of(row, index, split)}: {error}") from None


def place_of(row: object, index: int, split: str) -> str:
    return (row.get(PLACE_COLUMN) if isinstance(row, Mapping) else None) or f"row {index} of the {split}"


class TeachersCheck(Protocol):
    """What a teacher needs of each row."""

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that it reads, in lower case."""

    def __call__(self, cells: Item, encoded: Encoded) -> set[str]:
        """Raises `RowError`, or returns its findings."""


@dataclass
class Encoder:
    """What causal and encoder-decoder rows share: reading, checks, and errors that name the row."""

    tokenizer: PreTrainedTokenizerBase
    budget: Budget = Budget()
    columns: Mapping[str, str] | None = None
    text_field: str = "text"
    needs_answer: bool = False
    always_samples: bool = False  # No step trains on the rows' own answers.
    vocab: int | None = None  # Ids from here on are outside one of the heads.
    student_only: frozenset[int] = frozenset()
    checks: Sequence[TeachersCheck] = ()
    defaults: TemplateDefaults = TemplateDefaults()
    is_strict: bool = True  # False under the first data rules, which leave no row out for what is lost of it.
    opening: list[int] = field(init=False, default_factory=list)  # What starts a text that has no template.

    @property
    def teachers_columns(self) -> list[str]:
        return [name for check in self.checks for name in check.columns] + self.defaults.columns

    def read(self, cells: Item) -> Example | None:
        """None for a blank row."""
        example = read_example(cells, self.columns, self.text_field)
        return example and self.defaults.applied(example, cells)

    def images_of(self, cells: Item) -> tuple[Picture, ...]:
        return ()

    def stamp(self, rows: Iterable[Item]) -> str:
        """It changes with whatever the rows only name, so that their tokens are not taken from a stale cache."""
        return ""

    def __call__(self, rows: Sequence[Item], indices: Sequence[int], split: str = "batch") -> list[Encoded]:
        results, waiting, size = [], [], 0
        for row, index in zip(rows, indices, strict=True):
            with naming(row, index, split):
                example = self.read(row)
                draft = Draft([]) if example is None else self.draft(example)
                size += len("".join(draft.texts).encode())  # This also refuses a lone surrogate.
            waiting.append(_Waiting(row, index, example, draft))
            if size > _TOKENIZED_AT_ONCE:
                results += self._finished(waiting, split)
                waiting, size = [], 0
        return results + self._finished(waiting, split)

    def _finished(self, waiting: list["_Waiting"], split: str) -> list[Encoded]:
        tokens, results = iter(self.tokenize([text for each in waiting for text in each.draft.texts])), []
        for row, index, example, draft in waiting:
            if example is None:
                results.append(Encoded(format="blank"))
                continue
            own = [next(tokens) for _ in draft.texts]
            with naming(row, index, split):
                encoded = self.finish(example, draft, own)
                self._check(encoded)
                encoded.findings |= example.findings | draft.findings
                for check in self.checks if encoded.input_ids else ():
                    encoded.findings |= check(row, encoded)
            encoded.format = example.format
            encoded.findings -= {finding(UNUSED, f"the column `{name}`") for name in self.teachers_columns}
            if any(
                has_unknown_token(self.tokenizer, text, each.ids) for text, each in zip(draft.texts, own, strict=True)
            ):
                encoded.findings |= {UNKNOWN, *([_UNKNOWN_TARGET] if self._has_unknown_target(encoded) else [])}
            results.append(self._unless_left_out(encoded))
        return results

    def _has_unknown_target(self, encoded: Encoded) -> bool:
        return self.tokenizer.unk_token_id in encoded.labels and not self.always_samples

    def _unless_left_out(self, encoded: Encoded) -> Encoded:
        reasons = reasons_to_leave_out(encoded.findings)
        if reasons and self.is_strict:
            return Encoded(format=encoded.format, findings=reasons)
        return replace(encoded, findings=encoded.findings - reasons) if encoded.input_ids else encoded

    def tokenize(self, texts: list[str]) -> list["Tokens"]:
        if not texts:
            return []
        fast = self.tokenizer.is_fast
        out = self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, return_offsets_mapping=fast, verbose=False
        )
        return [Tokens(ids, out["offset_mapping"][i] if fast else None) for i, ids in enumerate(out["input_ids"])]

    def draft(self, example: Example) -> "Draft":
        raise NotImplementedError

    def finish(self, example: Example, draft: "Draft", tokens: list["Tokens"]) -> Encoded:
        raise NotImplementedError

    def _check(self, encoded: Encoded) -> None:
        if self.needs_answer and encoded.input_ids and all(label == IGNORE for label in encoded.labels):
            raise RowError(
                "it has a prompt but no answer. Prompt-only rows train when every step generates, so set "
                "`lmbda=1` with no `cold_start`, or `seq_kd=True`. If the answer is in another column, name it in "
                "`dataset_columns`."
            )
        refuse_unshared(self._shared_ids(encoded) - {IGNORE}, self.tokenizer, self.vocab, self.student_only)

    def _shared_ids(self, encoded: Encoded) -> set[int]:
        """Those that a teacher must know too."""
        return {*encoded.input_ids, *encoded.labels, *encoded.prompt_ids}


def has_unknown_token(tokenizer: PreTrainedTokenizerBase, text: str, ids: list[int]) -> bool:
    unknown = tokenizer.unk_token_id
    if unknown in (None, tokenizer.eos_token_id, tokenizer.bos_token_id):
        return False
    return ids.count(unknown) > text.count(tokenizer.unk_token)


def refuse_unshared(
    ids: set[int], tokenizer: PreTrainedTokenizerBase, vocab: int | None, student_only: frozenset[int]
) -> None:
    if outside := ids & student_only or {i for i in ids if vocab and not 0 <= i < vocab}:
        first = min(outside)
        name = tokenizer.convert_ids_to_tokens(first) if 0 <= first < len(tokenizer) else None
        raise RowError(
            f"it holds the token {name!r} (id {first}), which is not in the vocabulary that the models share. Remove "
            "it from the data and the chat template, or give it to both models."
        )


@dataclass
class Tokens:
    ids: list[int]
    offsets: list[Span] | None


@dataclass
class Draft:
    """The texts that a row needs tokenized."""

    texts: list[str]
    chat: Chat | None = None
    findings: set[str] = field(default_factory=set)


class _Waiting(NamedTuple):
    row: Item
    number: int
    example: Example | None  # None for a blank row.
    draft: Draft
