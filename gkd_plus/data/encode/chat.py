"""Finds the assistant's turns in a rendered conversation, for any chat template.

Generation markers are not consulted: most templates lack them, and some leave out the token that ends the turn.
"""

import re
from bisect import bisect_left
from functools import cached_property
from itertools import accumulate
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..messages import Message, RowError, is_masked
from .dialect import REFUSALS, TAG, Dialect, dialect_of

Span = tuple[int, int]

# For a model that has no template, when its teacher has none to lend.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% if tools %}{{ 'Tools: ' + tools | tojson + '\\n\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize + ':\\n' + message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_FEW_ANSWERS = 8  # Rendering all that comes before each answer takes quadratic time, so it is only for so many.
_MARK = re.compile(r"GKD7Q([AB])(\d+)Q7DKG")
_HEADER = re.compile(rf"(?:{TAG})(?:assistant|model)(?:{TAG})?\s*$")


class Chat:
    """A conversation and the template that renders it."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        messages: list[Message],
        template_kwargs: dict[str, Any],
        dialect: Dialect | None = None,
    ) -> None:
        self.tokenizer, self.messages, self.kwargs = tokenizer, messages, template_kwargs
        self.dialect = dialect or dialect_of(tokenizer, template_kwargs.get("chat_template"))
        # Runs of consecutive assistant messages, as (first, past the last). An opening greeting is context.
        self.answers: list[Span] = []
        for i, message in enumerate(messages[1:], 1):
            if message["role"] == "assistant" and messages[i - 1]["role"] != "assistant":
                self.answers.append((i, i + 1))
            elif message["role"] == "assistant" and self.answers:
                self.answers[-1] = (self.answers[-1][0], i + 1)
        self.answered = messages[-1]["role"] == "assistant"
        self.context = messages[: self.answers[-1][0]] if self.answered else messages
        self.prompt = self.render(self.context, prompt=True)
        self.rendered = self.render(messages) if self.answered else self.prompt
        # The model must learn to stop even if the template writes nothing after the last answer.
        self.text = self.rendered + (self.dialect.closer(messages[-1]) if self.answered else "")

    def render(self, messages: list[Message], prompt: bool = False, **overrides: object) -> str:
        try:
            options = self.kwargs | overrides | {"tokenize": False, "add_generation_prompt": prompt}
            text = self.tokenizer.apply_chat_template(self.dialect.adapted(messages), **options)
        except REFUSALS as error:
            raise RowError(f"the chat template refuses it ({error}). Change the row or `chat_template_path`.") from None
        text = self.dialect.finished(text, messages)
        # A few templates add the generation prompt whether it is asked for or not.
        header = None if prompt else _HEADER.search(text[-100:])
        return text.removesuffix(header[0]) if header and self.prompt.endswith(header[0]) else text

    def wanted_answers(self, last_only: bool) -> list[Span]:
        """The `answers` that get a loss. A turn with a weight of 0 does not, nor does one that it runs on into."""
        answers = self.answers[-1:] if last_only else self.answers
        return [(first, past) for first, past in answers if not any(map(is_masked, self.messages[first:past]))]

    def spans_of(self, answers: list[Span]) -> list[Span]:
        """Character spans of `text`, from just after each generation prompt through the end of that turn."""
        spans = []
        for first, past in answers:
            start, end = self._span(first, past)
            spans.append((start, self._through_closer(end, self.dialect.closer(self.messages[past - 1]))))
        return spans

    def _span(self, first: int, past: int) -> Span:
        final = past == len(self.messages)
        if not final and len(self.answers) > _FEW_ANSWERS and self._marked is not None:
            return self._marked.span(first, past)
        prompt = self.prompt if final else self.render(self.messages[:first], prompt=True)
        closed = self.rendered if final else self.render(self.messages[:past])
        if closed.startswith(prompt) and self.rendered.startswith(closed) and (final or _ends_in_tag(closed)):
            return len(prompt), len(closed)
        if self._marked is None:
            raise RowError("the chat template changes the turns' text, so the answers cannot be located. Pre-tokenize.")
        return self._marked.span(first, past)

    @cached_property
    def _marked(self) -> "_Marked | None":
        marked = _Marked(self)
        return marked if marked.text == self.rendered else None

    def _through_closer(self, end: int, closer: str) -> int:
        if not closer or self.text.endswith(closer, 0, end):
            return end
        following = re.compile(rf"\s*{re.escape(closer)}").match(self.text, end)
        return following.end() if following else end


def _ends_in_tag(text: str) -> bool:
    return re.search(rf"(?:{TAG})$", text.rstrip()[-42:]) is not None


class _Marked:
    """Locates turns in a long conversation, or where a template rewrites history or starts an answer its own way.

    Marks around the other parties' words show where each gap between them lies in the final text. The answer is that
    gap without the headers at its two ends.
    """

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.messages = [self._with_marks(message, i) for i, message in enumerate(chat.messages)]
        self.text, marks = self._render(self.messages, prompt=not chat.answered)
        self.marks = sorted(marks)
        self.reached = list(accumulate((position for _, position in self.marks), max))

    @staticmethod
    def _with_marks(message: Message, index: int) -> Message:
        content, core = message["content"], message["content"].strip()
        if message["role"] == "assistant":
            return message
        # Inside any outer whitespace, which many templates trim.
        return message | {"content": content.replace(core, f"GKD7QA{index}Q7DKG{core}GKD7QB{index}Q7DKG", 1)}

    def _render(self, messages: list[Message], prompt: bool = False) -> tuple[str, list[tuple[int, int]]]:
        """The text without marks, and (message index, position) for each mark."""
        marked, marks, removed = self.chat.render(messages, prompt), [], 0
        for match in _MARK.finditer(marked):
            marks.append((int(match[2]), match.start() - removed))
            removed += len(match[0])
        return _MARK.sub("", marked), marks

    def _tail(self, first: int, past: int, prompt: bool = False) -> str:
        """How the conversation ends if it stops before turn `past`, which is in or at the answer from `first`."""
        answers, messages = self.chat.answers, self.messages
        before = answers[max(0, bisect_left(answers, (first, 0)) - 1)][0]
        text, marks = self._render(messages[: answers[0][0]] + messages[before:past], prompt)
        return text[marks[-1][1] :] if marks else text

    def span(self, first: int, past: int) -> Span:
        earlier, later = (bisect_left(self.marks, (index, 0)) for index in (first, past))
        begin = self.reached[earlier - 1] if earlier else 0
        following = (self.marks[i][1] for i in range(later, len(self.marks)))
        stop = next((position for position in following if position >= begin), None)
        gap = self.text[begin:stop]
        start = _answer_start(gap, self._tail(first, first, prompt=True), self.messages[first])
        end = len(gap) if stop is None else _answer_end(gap, self._tail(first, past), start)
        return begin + start, begin + end


def _answer_start(gap: str, generation_prompt: str, answer: Message) -> int:
    start = len(commonprefix([gap, generation_prompt]))
    if start == len(generation_prompt):
        return start
    # The match may have run on into a tag or a word that merely begins like the rest of the generation prompt.
    pieces = [match.span() for match in re.finditer(TAG, gap[: start + 42])]
    if content := answer["content"].strip():
        pieces += [(at, at + len(content)) for at in [gap.rfind(content)] if at >= 0]
    return min([start, *(low for low, high in pieces if low < start < high)])


def _answer_end(gap: str, as_last_turn: str, start: int) -> int:
    """`as_last_turn` is how the gap reads when the conversation stops there. Its ending is looked for in `gap`."""
    end = len(as_last_turn) if gap.startswith(as_last_turn) else None
    answer = as_last_turn.removeprefix(gap[:start])  # The next turn's header may be spelled like this one's.
    pieces = [piece for piece in re.split(f"({TAG})", answer) if piece.strip()]
    while end is None and pieces:
        piece = pieces.pop().strip()
        if (at := gap.rfind(piece, start)) >= 0:
            end = at + len(piece)
    if end is None:
        return start
    if not _ends_in_tag(gap[start:end]) and (tag := re.match(rf"\s*(?:{TAG})", gap[end:])):
        return end + tag.end()  # Such a template ends a turn with the next turn's opening token.
    trailing = as_last_turn[len(as_last_turn.rstrip()) :]
    return end + len(trailing) if gap.startswith(trailing, end) and not gap[:end].endswith(trailing) else end
