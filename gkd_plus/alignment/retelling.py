"""Puts one model's turn into another's conversation, so that reasoning stays reasoning and a call stays a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..data.messages import Message, reasoning_of
from .matching import matched
from .translation import Translation, Translator, Voice
from .turns import said_in


@dataclass(frozen=True)
class Turn:
    ids: list[int]
    context: list[int]  # All that its writer had read before.


@dataclass(frozen=True)
class Retelling:
    """A turn that has only content is copied byte for byte. The target's template writes any other."""

    translator: Translator
    options: Mapping[str, Any]  # Of the target's chat template.

    def __call__(
        self, turn: Turn, context: list[int], closing: Sequence[int] = (), rendered: list[int] | None = None
    ) -> tuple[list[int], Translation]:
        """Returns the target's `context`, whose end may have changed, and the turn that follows it.

        `closing` ends the target's turn. `rendered` is the target's own version, of a turn that a data set gave.
        """
        source, target = self.translator.source, self.translator.target
        message = self._parsed(source, turn)
        is_plain = _is_plain(source, turn, message) and not source.ending and not target.ending
        if rendered is not None and self._have_the_same_reasoning(turn, Turn(rendered, context)):
            if is_plain and message["content"].strip() in target.turns.text(rendered):
                opening = target.opening * (rendered[: len(target.opening)] == target.opening)
                return context, self.translator(turn.ids, True, closing, opening)
            return context, matched(source.vocabulary, turn.ids, target.vocabulary, rendered, said_in(message))
        if is_plain:
            return context, self.translator(turn.ids, True, closing, target.opening_after(context))
        written = target.turns.written(message, self.options)
        context = _without_ending(context, written.replaced, target)
        return context, self._matched(turn, message, written.text, closing)

    def after(self, prompt: list[int], turn: Turn) -> list[int]:
        """The turn's ids after a prompt that cannot change. If that has closed the reasoning, the turn gets none."""
        context, translation = self(turn, prompt)
        if context == prompt:
            return translation.ids
        message = self._parsed(self.translator.source, turn) | {"reasoning_content": ""}
        return self._matched(turn, message, self.translator.target.turns.written(message, self.options).text).ids

    def _have_the_same_reasoning(self, ours: Turn, theirs: Turn) -> bool:
        """Either template may have dropped it from a data set's turn. Both models must then read the source's."""
        source, target = self.translator.source, self.translator.target
        is_kept = _shows_reasoning(target.turns.text(theirs.ids), self._parsed(source, ours))
        return is_kept and _shows_reasoning(source.turns.text(ours.ids), self._parsed(target, theirs))

    def _parsed(self, voice: Voice, turn: Turn) -> Message:
        end = voice.end_of(turn.ids)
        message = voice.turns.parsed(turn.ids[:end], turn.ids[end : end + 1], turn.context, self.options.get("tools"))
        opening, ending = voice.turns.text(voice.opening), voice.turns.text(voice.ending)
        return message | {"content": message["content"].removeprefix(opening).removesuffix(ending)}

    def _matched(self, turn: Turn, message: Message, text: str, closing: Sequence[int] = ()) -> Translation:
        source, target, said = self.translator.source, self.translator.target, said_in(message)
        ids = _encoded(target, text, said)
        end = target.end_of(ids)
        ids = ids[:end] + list(closing or ids[end : end + 1] or [target.stop])
        return matched(source.vocabulary, turn.ids, target.vocabulary, ids, said)


def _encoded(voice: Voice, text: str, said: list[str]) -> list[int]:
    """A stop token's name in what is `said` stays text, and does not end the turn."""
    stops, ids = [voice.turns.text([stop]) for stop in voice.vocabulary.stops], []
    for own in said:
        if own in text and any(stop in own for stop in stops):
            before, _, text = text.partition(own)
            ids += voice.turns.tokenizer.encode(before, add_special_tokens=False) + voice.vocabulary.cut(own.encode())
    return ids + voice.turns.tokenizer.encode(text, add_special_tokens=False)


def _shows_reasoning(text: str, message: Message) -> bool:
    """Not only where the rest of the message has the same words."""
    reasoning = reasoning_of(message)
    return not reasoning or text.count(reasoning) > sum(each.count(reasoning) for each in said_in(message)[1:])


def _is_plain(voice: Voice, turn: Turn, message: Message) -> bool:
    """Whether the content is all that follows the template's usual opening."""
    if reasoning_of(message) or "tool_calls" in message:
        return False
    ids = turn.ids[len(voice.opening) :] if turn.ids[: len(voice.opening)] == voice.opening else turn.ids
    return voice.turns.text(ids).lstrip()[:1] == (message["content"].lstrip() or voice.turns.text(ids).lstrip())[:1]


def _without_ending(context: list[int], ending: str, voice: Voice) -> list[int]:
    counts = range(1, len(ending) + 1)
    count = next((n for n in counts if voice.turns.text(context[-n:]) == ending), 0)
    return context[: len(context) - count]
