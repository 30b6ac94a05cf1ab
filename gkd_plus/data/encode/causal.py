"""Encodes rows for a causal model."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from ...losses.functional import IGNORE
from ..findings import (
    EARLIER_TURNS,
    LOST,
    PARTLY_MASKED,
    REASONING,
    TOOLS,
    UNANSWERED,
    UNTEMPLATED,
    finding,
)
from ..formats import Example
from ..messages import Message, RowError, is_masked, reasoning_of
from .audit import audit, is_untemplated
from .chat import PLAIN_TEMPLATE, Chat, Span
from .dialect import training_template
from .encoder import Draft, Encoded, Encoder, Tokens, too_long
from .lengths import cut_conversation, cut_middle


@dataclass
class CausalEncoder(Encoder):
    loss_on: str = "all_turns"

    def __post_init__(self) -> None:
        if self.loss_on not in ("all_turns", "last_turn"):
            raise ValueError(f"`loss_on` must be 'all_turns' or 'last_turn', not {self.loss_on!r}.")
        plain, full = (self.tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (False, True))
        self.opening = full[: full.index(plain[0])] if plain and plain[0] in full else []  # The BOS that it adds.

    def draft(self, example: Example) -> Draft:
        if example.messages is not None:
            return self.conversation_draft(example.messages, example.template_kwargs)
        if example.input_ids is not None:
            return Draft([])
        prompt = example.prompt or ""
        whole = prompt + (example.text or example.completion or "")
        if self.tokenizer.eos_token and whole.rstrip().endswith(self.tokenizer.eos_token):
            whole = whole if whole == prompt else whole.rstrip()  # It ends already, so it gets no second EOS.
        return Draft([prompt, whole], findings={UNTEMPLATED} if is_untemplated(example, self.tokenizer) else set())

    def conversation_draft(self, messages: list[Message], own_kwargs: dict[str, Any]) -> Draft:
        kwargs = ({} if self.tokenizer.chat_template else {"chat_template": PLAIN_TEMPLATE}) | own_kwargs
        chat = Chat(self.tokenizer, messages, kwargs)
        found = self._audit(chat)
        if found and self._loses_part_of_an_answer(chat, found):
            # Many templates drop reasoning, which is right for a prompt. TRL's versions for training keep it.
            template = None if "chat_template" in kwargs else training_template(self.tokenizer)
            if template:
                other = Chat(self.tokenizer, messages, kwargs | {"chat_template": template})
                left = self._audit(other)
                # It may keep the tool calls and still lose the tools, which is the same finding.
                if left < found or (left == found and len(other.text) > len(chat.text)):
                    chat, found = other, left
        return Draft([chat.prompt, chat.text], chat, found | self._findings_about_turns(chat))

    def _audit(self, chat: Chat) -> set[str]:
        if self.always_samples:
            return audit(chat, unread=range(len(chat.context), len(chat.messages)))
        return audit(chat, {turn for span in chat.wanted_answers(self.loss_on == "last_turn") for turn in range(*span)})

    def _findings_about_turns(self, chat: Chat) -> set[str]:
        found, messages = set(), chat.messages
        earlier = [past for _, past in chat.wanted_answers(last_only=False) if past < len(messages)]
        if earlier and self.always_samples and self.loss_on == "all_turns":
            found.add(EARLIER_TURNS)
        if any(0 < sum(map(is_masked, messages[first:past])) < past - first for first, past in chat.answers):
            found.add(PARTLY_MASKED)
        return found

    def _cut(self, chat: Chat, room: int) -> Chat | None:
        return cut_conversation(chat, room)

    def _loses_part_of_an_answer(self, chat: Chat, found: set[str]) -> bool:
        """Whether a turn that gets a loss has reasoning or a tool call that the template has left out."""
        if self.always_samples or not chat.answered:
            return False
        turns = [
            turn
            for first, past in chat.wanted_answers(self.loss_on == "last_turn")
            for turn in chat.messages[first:past]
        ]
        thoughts = (
            reasoning_of(turn) or turn["content"].rpartition("</think>")[0].rpartition("<think>")[2] for turn in turns
        )
        if finding(LOST, TOOLS) in found and any("tool_calls" in turn for turn in turns):
            return True
        return finding(LOST, REASONING) in found and any(thought.strip() not in chat.text for thought in thoughts)

    def finish(self, example: Example, draft: Draft, tokens: list[Tokens]) -> Encoded:
        if draft.chat is not None:
            encoded = self._conversation(example, draft.chat, *tokens)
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
            opening = [] if whole.ids[: len(self.opening)] == self.opening else self.opening
            ids, labels = opening + whole.ids, [IGNORE] * (len(opening) + len(whole.ids))
            if example.text or example.completion:
                start = len(opening) + self._token_span(draft.texts[1], whole, (len(draft.texts[0]), 0))[0]
                ids += [eos for eos in [self.tokenizer.eos_token_id] if eos not in (None, ids[-1])]
                labels = labels[:start] + ids[start:]
            encoded = self._sequence(ids, labels, opening + prompt.ids if example.prompt else None)

        return self._within_budget(encoded)

    def _within_budget(self, encoded: Encoded) -> Encoded:
        needed = max(len(encoded.prompt_ids) + 1, 0 if self.always_samples else len(encoded.input_ids))
        if not self.budget.cuts and needed > self.budget.length:
            return too_long(self.budget.length)
        if len(encoded.input_ids) > self.budget.length:  # Nothing is added at the cut: the answer did not end there.
            encoded.input_ids, encoded.labels = (x[: self.budget.length] for x in (encoded.input_ids, encoded.labels))
            encoded.cut_answer = self.budget.cuts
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

    def _conversation(self, example: Example, chat: Chat, prompt: Tokens, whole: Tokens) -> Encoded:
        room = self.budget.prompt_room(max(1, len(whole.ids) - len(prompt.ids)))
        if cut := len(prompt.ids) > room:
            if (shorter := self._cut(chat, room)) is None:
                return Encoded()
            chat, (prompt, whole) = shorter, self.tokenize([shorter.prompt, shorter.text])
        labels = [IGNORE] * len(whole.ids)
        # A log may end in a turn that nobody answered. Its earlier answers are then all that there is to learn.
        unfinished = not chat.answered and example.prompt_turns is None and bool(chat.answers)
        unfinished &= self.needs_answer or (chat.messages[-1]["role"] != "user" and not self.always_samples)
        spans = chat.spans_of(chat.wanted_answers(self.loss_on == "last_turn")) if chat.answered or unfinished else []
        if self.needs_answer and not spans and (chat.answered or unfinished):
            return Encoded()  # Each of its answers has a weight of 0.
        for span in spans:
            first, past = self._token_span(chat.text, whole, span)
            labels[first:past] = whole.ids[first:past]
        return Encoded(
            whole.ids, [IGNORE, *labels[1:]], prompt.ids, cut, findings={UNANSWERED} if unfinished else set()
        )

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
