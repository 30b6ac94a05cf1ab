"""Writes one model's answer in another's tokens, and says which tokens of the two cover the same text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, takewhile
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ..data.encode.causal import CausalEncoder
from ..losses.functional import IGNORE
from .turns import TurnFormat
from .vocabulary import Vocabulary

# Before each word, and around bytes that are not UTF-8.
_SAFE_CUTS = re.compile(r"([\udc80-\udcff]+)|(?= \S)")


@dataclass(frozen=True)
class Voice:
    """How a model writes a turn. Its template puts `opening` in front of an answer's text, and `stop` after it."""

    vocabulary: Vocabulary
    turns: TurnFormat
    opening: list[int]
    space: bytes  # After the `opening`. It belongs to the answer's first token.
    ending: list[int]  # Between the text and the `stop`. Few templates have one.
    stop: int

    @classmethod
    def of(cls, vocabulary: Vocabulary, tokenizer: PreTrainedTokenizerBase, owner: str) -> "Voice":
        (row,) = CausalEncoder(tokenizer)([{"question": "Question", "answer": "Answer"}], [0])
        turn = [label for label in row.labels if label != IGNORE]
        stop = next((i for i in [*turn, *vocabulary.stops] if i in vocabulary.stops), None)
        if stop is None:
            raise ValueError(f"`align_tokenizers` needs a token that ends a turn, and {owner} has none. Set its EOS.")
        first = next((n for n, i in enumerate(turn) if b"Answer" not in vocabulary.text(turn[n + 1 :])), 0)
        spaced = vocabulary.text(turn[:first] + turn[first : first + 1]).rpartition(b"A")[0].endswith(b" ")
        opening = turn[:first]
        if spaced and opening and vocabulary.pieces[opening[-1]] == b" ":
            opening.pop()
        spaced &= not vocabulary.text(row.prompt_ids).endswith(b" ")
        past = next((n for n in range(len(turn)) if b"Answer" in vocabulary.text(turn[:n])), len(turn))
        ending = list(takewhile(lambda i: i not in vocabulary.stops, turn[past:])) if stop in turn else []
        return cls(vocabulary, TurnFormat(tokenizer), opening, b" " * spaced, ending, stop)

    def opening_after(self, context: list[int]) -> list[int]:
        """What must still come before an answer's text. A template's option may have put it into the prompt."""
        if not self.opening and self.turns.is_thinking(context):
            return self.turns.tokenizer.encode("\n</think>\n\n", add_special_tokens=False)
        return self.opening * (context[-len(self.opening) :] != self.opening)

    def end_of(self, ids: Sequence[int]) -> int:
        """Where an answer's first stop token is."""
        return next((n for n, i in enumerate(ids) if i in self.vocabulary.stops), len(ids))


class Link(NamedTuple):
    """Places in the two answers that hold the same text, and cannot be cut any further."""

    source: range
    target: range
    opens: bool = False  # It starts a turn, where only one of the two models writes a space.


@dataclass
class Translation:
    ids: list[int] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)  # A token that is in none has no counterpart.
    of_template: int = 0  # How many of those only belong to the source's template.

    def add_each(self, start: int, ids: Sequence[int], opens: bool = False) -> None:
        """Tokens that stand for the source's one by one, from `start` on."""
        for n, token in enumerate(ids, start):
            self.links.append(Link(range(n, n + 1), range(len(self.ids), len(self.ids) + 1), opens and n == start))
            self.ids.append(token)


class Translator:
    def __init__(self, source: Voice, target: Voice) -> None:
        self.source, self.target = source, target
        self.spaces = (b"", b"") if source.space == target.space else (source.space, target.space)
        ours, theirs = source.vocabulary, target.vocabulary
        self.same_opening = self._names(source, source.opening) == self._names(target, target.opening)
        self.same_tokens = (
            ours.ids.keys() == theirs.ids.keys()
            and ours.names.keys() == theirs.names.keys()
            and {ours.names.get(i) for i in ours.stops} == {theirs.names.get(i) for i in theirs.stops}
            and not any(self.spaces)
        )

    @staticmethod
    def _names(voice: Voice, ids: Sequence[int]) -> list[bytes | str | None]:
        return [voice.vocabulary.pieces[i] or voice.vocabulary.names.get(i) for i in ids]

    def __call__(
        self, ids: list[int], in_turn: bool, closing: Sequence[int] = (), opening: Sequence[int] | None = None
    ) -> Translation:
        """`in_turn` is false for text outside a chat template.

        `opening` and `closing` stand around the target's text, in place of its usual `opening` and `stop`.
        """
        result, start, end = Translation(), 0, self.source.end_of(ids)
        if in_turn and not self.same_opening:
            start = result.of_template = len(self.source.opening) * (
                ids[: len(self.source.opening)] == self.source.opening
            )
        if in_turn and not (self.same_opening and self.target.opening):
            result.ids += self.target.opening if opening is None else opening
        opens = in_turn and any(self.spaces)
        for is_text, group in groupby(ids[start:end], lambda i: bool(self.source.vocabulary.pieces[i])):
            run = list(group)
            if self.same_tokens:
                names = self.source.vocabulary.names
                result.add_each(start, [self.target.vocabulary.ids[names[i]] if i in names else i for i in run])
            elif is_text:
                self._add_text(result, start, run, opens)
            else:
                self._add_special(result, start, run, opens)
            start, opens = start + len(run), False
        if end < len(ids):
            stop, *after = closing or [self.target.stop]
            result.add_each(end, [stop], opens)
            if self._names(self.source, ids[end + 1 :]) == self._names(self.target, after):
                result.add_each(end + 1, after)
            else:
                result.ids += after
                result.of_template += len(ids) - end - 1
        return result

    def _add_special(self, result: Translation, start: int, run: list[int], opens: bool) -> None:
        for n, token in enumerate(run, start):
            name = self.source.vocabulary.names.get(token, "")
            if (same := self.target.vocabulary.special(name)) is not None:
                result.add_each(n, [same], opens and n == start)
            else:
                result.ids += self.target.vocabulary.cut(name.encode())

    def _add_text(self, result: Translation, start: int, run: list[int], opens: bool) -> None:
        pieces = [self.source.vocabulary.pieces[i] for i in run]
        dropped, added = self.spaces if opens else (b"", b"")
        pieces[0] = pieces[0].removeprefix(dropped)
        # For each place in the text at which one of the source's tokens ends, the index of its next token.
        cuts = {end: n for n, end in enumerate(accumulate(map(len, pieces)), start + 1) if end > 0}
        place, since, is_exact = -len(added), (start, len(result.ids)), True
        for ids, length, exact in _spelled(self.target.vocabulary, added + b"".join(pieces)):
            result.ids += ids
            place, is_exact = place + length, is_exact and exact
            if place in cuts:
                if is_exact:
                    ranges = range(since[0], cuts[place]), range(since[1], len(result.ids))
                    result.links.append(Link(*ranges, opens and since[0] == start))
                since, is_exact = (cuts[place], len(result.ids)), True


def _spelled(vocabulary: Vocabulary, text: bytes) -> Iterator[tuple[list[int], int, bool]]:
    """Tokens, the number of bytes that they stand for, and whether they spell exactly those. If so, there is one."""
    parts = [(text, vocabulary.cut(text))]
    if vocabulary.text(parts[0][1]) != text:
        words = filter(None, _SAFE_CUTS.split(text.decode(errors="surrogateescape")))
        parts = [(part, vocabulary.cut(part)) for part in (word.encode(errors="surrogateescape") for word in words)]
    for part, ids in parts:
        if vocabulary.text(ids) == part and all(vocabulary.pieces[i] for i in ids):
            yield from (([i], len(vocabulary.pieces[i]), True) for i in ids)
        else:
            yield ids, len(part), False
