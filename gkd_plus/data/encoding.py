"""Turns rows into token ids, labels and a prompt to generate from."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..losses.functional import IGNORE
from .chat import PLAIN_TEMPLATE, Chat, Span
from .formats import PLACE_COLUMN, Example, RowError, read_example
from .lengths import Budget, cut_conversation, cut_middle


@dataclass
class Encoded:
    """A row with no `input_ids` is one to drop."""

    input_ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    prompt_ids: list[int] = field(default_factory=list)
    cut_prompt: bool = False
    cut_answer: bool = False
    lost_tools: bool = False
    format: str = ""
    per_token: dict[str, list[float]] = field(default_factory=dict)


@contextmanager
def naming(row: object, index: int, split: str) -> Iterator[None]:
    """Put the row's place in front of any complaint about it."""
    try:
        yield
    except ValueError as error:
        place = row.get(PLACE_COLUMN) if isinstance(row, Mapping) else None
        raise RowError(f"Cannot use {place or f'row {index} of the {split}'}: {error}") from None


@dataclass
class Encoder:
    """What causal and encoder-decoder rows share: reading, checks, and errors that name the row."""

    tokenizer: PreTrainedTokenizerBase
    budget: Budget = Budget()
    columns: Mapping[str, str] | None = None
    text_field: str = "text"
    needs_answer: bool = False
    vocab: int | None = None  # Ids from here on are outside one of the heads.
    student_only: frozenset[int] = frozenset()

    def __call__(self, rows: Sequence[Any], indices: Sequence[int], split: str = "batch") -> list[Encoded]:
        drafts = []
        for row, index in zip(rows, indices, strict=True):
            with naming(row, index, split):
                example = read_example(row, self.columns, self.text_field)
                drafts.append(None if example is None else (example, self.draft(example)))
                if example is not None:
                    "".join(drafts[-1][1].texts).encode()  # type: ignore[index]  # Refuses a lone surrogate.
        tokens = iter(self.tokenize([text for pair in drafts if pair for text in pair[1].texts]))
        results = []
        for row, index, pair in zip(rows, indices, drafts, strict=True):
            with naming(row, index, split):
                encoded = self.finish(*pair, [next(tokens) for _ in pair[1].texts]) if pair else Encoded()
                self._check(encoded)
            encoded.format = pair[0].format if pair else "blank"
            results.append(encoded)
        return results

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
                "it has a prompt but no answer. Prompt-only rows train when every step generates, so set `lmbda=1` or "
                "`seq_kd=True`. If the answer is in another column, name it in `dataset_columns`."
            )
        ids = {*encoded.input_ids, *encoded.labels, *encoded.prompt_ids} - {IGNORE}
        refuse_unshared(ids, self.tokenizer, self.vocab, self.student_only)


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


@dataclass
class CausalEncoder(Encoder):
    loss_on: str = "all_turns"

    def __post_init__(self) -> None:
        if self.loss_on not in ("all_turns", "last_turn"):
            raise ValueError(f"`loss_on` must be 'all_turns' or 'last_turn', not {self.loss_on!r}.")
        plain, full = (self.tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (False, True))
        self._opening = full[: full.index(plain[0])] if plain and plain[0] in full else []  # The BOS that it adds.

    def draft(self, example: Example) -> Draft:
        if example.messages is not None:
            kwargs = {} if self.tokenizer.chat_template else {"chat_template": PLAIN_TEMPLATE}
            chat = Chat(self.tokenizer, example.messages, kwargs | example.template_kwargs)
            return Draft([chat.prompt, chat.text], chat)
        if example.input_ids is not None:
            return Draft([])
        prompt = example.prompt or ""
        return Draft([prompt, prompt + (example.text or example.completion or "")])

    def finish(self, example: Example, draft: Draft, tokens: list[Tokens]) -> Encoded:
        if draft.chat is not None:
            encoded = self._conversation(draft.chat, *tokens)
        elif example.input_ids is not None:
            if example.labels and len(example.labels) != len(example.input_ids):
                raise RowError("`labels` must be as long as `input_ids`, unshifted, with -100 where there is no loss.")
            ids = example.unpadded(example.input_ids)
            labels = example.unpadded(example.labels) if example.labels else ids
            encoded = self._sequence(ids, labels)
            if example.per_token:  # Cutting the tokens' places as if they were tokens shows which of them are kept.
                places = example.unpadded(list(range(len(example.input_ids))))
                kept = self._sequence(places, labels).input_ids[: self.budget.length]
                encoded.per_token = {name: [values[i] for i in kept] for name, values in example.per_token.items()}
        else:
            prompt, whole = tokens
            opening = [] if whole.ids[: len(self._opening)] == self._opening else self._opening
            ids, labels = opening + whole.ids, [IGNORE] * (len(opening) + len(whole.ids))
            if example.text or example.completion:
                start = len(opening) + self._token_span(draft.texts[1], whole, (len(draft.texts[0]), 0))[0]
                ids += [eos for eos in [self.tokenizer.eos_token_id] if eos not in (None, ids[-1])]
                labels = labels[:start] + ids[start:]
            encoded = self._sequence(ids, labels, opening + prompt.ids if example.prompt else None)

        if len(encoded.input_ids) > self.budget.length:  # Nothing is added at the cut: the answer did not end there.
            encoded.input_ids, encoded.labels = (x[: self.budget.length] for x in (encoded.input_ids, encoded.labels))
            encoded.cut_answer = True
        return encoded

    def _token_span(self, text: str, tokens: Tokens, span: Span) -> Span:
        """The tokens that overlap a span of characters."""
        if tokens.offsets is None:
            before = self.tokenize([text[:position] for position in span])
            first, past = (len(commonprefix([part.ids, tokens.ids])) for part in before)  # type: ignore[type-var]
            return first, past
        # A tokenizer that trims offsets gives whitespace no width, hence the second test.
        first = bisect_left(tokens.offsets, True, key=lambda offset: offset[1] > span[0] or offset[0] > span[0])
        past = bisect_right(tokens.offsets, span[1] - 1, key=lambda offset: offset[0])
        return first, len(tokens.ids) if span[1] >= len(text) else past

    def _conversation(self, chat: Chat, prompt: Tokens, whole: Tokens) -> Encoded:
        room = self.budget.prompt_room(max(1, len(whole.ids) - len(prompt.ids)))
        if cut := len(prompt.ids) > room:
            if (shorter := cut_conversation(chat, room)) is None:
                return Encoded()
            chat, (prompt, whole) = shorter, self.tokenize([shorter.prompt, shorter.text])
        labels = [IGNORE] * len(whole.ids)
        for span in chat.answer_spans(last_only=self.loss_on == "last_turn"):
            first, past = self._token_span(chat.text, whole, span)
            labels[first:past] = whole.ids[first:past]
        return Encoded(whole.ids, [IGNORE, *labels[1:]], prompt.ids, cut, lost_tools=chat.loses_tools())

    def _sequence(self, ids: list[int], labels: list[int], prompt: list[int] | None = None) -> Encoded:
        """A row without a template. Its answer is the last run of labelled tokens."""
        if not ids or (len(ids) < 2 and prompt is None):
            return Encoded()
        labels = [IGNORE, *labels[1:]]
        runs = [i for i in range(1, len(ids)) if labels[i] != IGNORE and labels[i - 1] == IGNORE]
        start = runs[-1] if runs else len(ids)
        room = self.budget.prompt_room(max(1, len(ids) - start))
        if prompt is None and start == 1:  # Plain text has no prompt, so generation continues its first half.
            return Encoded(ids, labels, ids[: min(len(ids) // 2, room)])
        ids, labels = (cut_middle(x[:start], room) + x[start:] for x in (ids, labels))
        prompt = prompt or ids[: min(start, room)]
        return Encoded(ids, labels, cut_middle(prompt, room), max(start, len(prompt)) > room)


@dataclass
class Seq2SeqEncoder(Encoder):
    """`budget.prompt` bounds the source, and `max_target_length` the target."""

    max_target_length: int | None = None

    def draft(self, example: Example) -> Draft:
        if example.input_ids is not None:
            return Draft([])
        source, target = example.prompt, example.completion
        if example.messages is not None:
            roles = [message["role"] for message in example.messages]
            asked = len(roles) - (roles[-1] == "assistant")
            if "assistant" not in roles[:asked]:
                source = "\n\n".join(message["content"] for message in example.messages[:asked])
                target = example.messages[-1]["content"] if asked < len(roles) else None
        if source is None:
            raise RowError("an encoder-decoder needs one source and one target. Map them with `dataset_columns`.")
        return Draft([source, target or ""])

    def tokenize(self, texts: list[str]) -> list[Tokens]:
        if not texts:
            return []
        out = self.tokenizer(texts[::2], text_target=texts[1::2], verbose=False)
        return [Tokens(ids, None) for pair in zip(out["input_ids"], out["labels"], strict=True) for ids in pair]

    def finish(self, example: Example, draft: Draft, tokens: list[Tokens]) -> Encoded:
        if example.input_ids is not None:
            source, target = example.unpadded(example.input_ids), example.labels or []
        else:
            source, target = tokens[0].ids, tokens[1].ids if draft.texts[1] else []
        ids, labels = cut_middle(source, self.budget.prompt_room()), target[: self.max_target_length]
        per_token = {name: values[: len(labels)] for name, values in example.per_token.items()}
        return Encoded(ids, labels, ids, len(ids) < len(source), len(labels) < len(target), per_token=per_token)
