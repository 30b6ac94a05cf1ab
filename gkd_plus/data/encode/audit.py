"""Finds what a chat template does not render of a conversation.

Each piece of text gets a mark of its own, and the conversation is rendered once more. Looking for the text alone would
not do, since a short piece may also stand somewhere else.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

from transformers import PreTrainedTokenizerBase

from ..findings import CHANGED, LEFT_OUT, LOST, REASONING, SPECIAL, TOOLS, UNUSED, finding
from ..formats import Example
from ..messages import REASONING_KEYS, Message, RowError
from .chat import PLAIN_TEMPLATE, Chat
from .dialect import TAG

_STRUCTURE = ("type", "required", "format", "id")  # Keys of a schema or a call whose values a template may act on.
_THINK_TAGS = ("<think>", "</think>")


def audit(chat: Chat, trained: Collection[int] = (), unread: Collection[int] = ()) -> set[str]:
    """`trained` are the turns that get a loss, and `unread` those that the model never gets."""
    marks, found = _Marks(), set()
    template = str(chat.kwargs.get("chat_template") or chat.tokenizer.chat_template)
    control = _control_pattern(chat.tokenizer, len(chat.tokenizer), template)
    messages = [marks.message(message, turn) for turn, message in enumerate(chat.messages)]
    marks.turn = None
    tools = marks.inside(chat.kwargs.get("tools"))
    marked = None
    with suppress(RowError):
        marked = chat.render(messages, prompt=not chat.answered, tools=tools)
    rendered = None if marked is None else set(re.findall(r"GKD7QC(\d+)Q", marked))
    for number, (kind, text, turn) in enumerate(marks.pieces):
        written, matters = _stands_in(chat.text, text), turn is not None and turn not in unread
        if not (written if rendered is None else str(number) in rendered):
            found.add(finding(LOST, kind))
            if matters and (turn in trained or kind != REASONING) and not _is_aside(chat, kind, turn, trained):
                found.add(_left_out("leaves out", kind))
        elif not written and kind != TOOLS:
            found.add(finding(CHANGED, kind))
            found |= {_left_out("changes", kind)} if turn in trained else set()
        for token in control.findall(text) if matters else ():
            found.add(finding(LEFT_OUT, f"their text spells the control token {token}. Remove it."))
    for name, value in marks.fields:
        if not isinstance(value, str) or not _stands_in(chat.text, value):
            found.add(finding(UNUSED, f"the field `{name}`"))
    options = (name for name in chat.kwargs if name not in ("tools", "chat_template") and name not in template)
    found |= {finding(UNUSED, f"the template option `{name}`") for name in options}
    return found | special_tokens_in([text for _, text, _ in marks.pieces], chat.tokenizer)


def _is_aside(chat: Chat, kind: str, turn: int | None, trained: Collection[int]) -> bool:
    """Some templates take what is said beside an earlier tool call for reasoning, and drop it from a prompt."""
    return kind == "assistant turns" and turn not in trained and "tool_calls" in chat.messages[turn or 0]


def _left_out(verb: str, kind: str) -> str:
    what = "tool calls" if kind == TOOLS else kind
    fix = "Set `chat_template_path` to a template that keeps that, or take it out of the rows."
    return finding(LEFT_OUT, f"the chat template {verb} their {what}. {fix}")


@lru_cache(8)
def _control_pattern(tokenizer: PreTrainedTokenizerBase, size: int, template: str) -> re.Pattern[str]:
    """The tokens that end a turn or start one. Any other special token may well be meant."""
    exchange = ""
    with suppress(RowError):
        turns = [{"role": role, "content": "Text"} for role in ("user", "assistant", "user")]
        chat = Chat(tokenizer, turns, {"chat_template": template})
        exchange = "".join(text.partition("Text")[2] for text in (chat.text, chat.render(turns[:2])))
    added = tokenizer.added_tokens_decoder.values()
    tokens = {each.content for each in added if each.content in (template if each.special else exchange)}
    tokens = {each for each in tokens if re.fullmatch(TAG, each)} | {tokenizer.eos_token, tokenizer.bos_token}
    return re.compile("|".join(re.escape(each) for each in tokens - {None, "", *_THINK_TAGS}) or "(?!)")


def is_untemplated(example: Example, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether a chat model gets a bare prompt. One that holds control tokens has been through a template already."""
    if example.prompt is None or tokenizer.chat_template in (None, "", PLAIN_TEMPLATE):
        return False
    return not special_tokens_in([example.prompt], tokenizer) and "[INST]" not in example.prompt


def special_tokens_in(texts: list[str], tokenizer: PreTrainedTokenizerBase) -> set[str]:
    pattern = _special_pattern(tokenizer, len(tokenizer))
    return {finding(SPECIAL, token) for text in texts for token in pattern.findall(text)}


@lru_cache(8)
def _special_pattern(tokenizer: PreTrainedTokenizerBase, size: int) -> re.Pattern[str]:
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    tokens = sorted({*added, *tokenizer.all_special_tokens} - {*_THINK_TAGS, ""}, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def _stands_in(whole: str, text: str) -> bool:
    """Templates trim a turn, which matters only for indented text. Some write it as a JSON string."""
    core = text.rstrip().lstrip("\n")
    core = core if core.startswith(("  ", "\t")) else core.lstrip()
    return core in whole or json.dumps(core, ensure_ascii=False)[1:-1] in whole


class _Marks:
    def __init__(self) -> None:
        self.turn: int | None = None  # The one that is being marked.
        self.pieces: list[tuple[str, str, int | None]] = []  # Each one's kind, text and turn. Its index is in its mark.
        self.fields: list[tuple[str, object]] = []  # Those of a turn that are not its text, such as `name`.

    def text(self, text: str, kind: str) -> str:
        if not text.strip():
            return text
        self.pieces.append((kind, text, self.turn))
        middle = (len(text) - len(text.lstrip()) + len(text.rstrip())) // 2  # Templates look at a text's two ends.
        return f"{text[:middle]}GKD7QC{len(self.pieces) - 1}Q{text[middle:]}"

    def inside(self, value: object) -> object:
        """A tool's schema or call, with each text in it marked."""
        if isinstance(value, dict):
            return {key: item if key in _STRUCTURE else self.inside(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.inside(item) for item in value]
        return self.text(value, TOOLS) if isinstance(value, str) else value

    def message(self, message: Message, turn: int) -> Message:
        marked, self.turn = dict(message), turn
        thought, end, said = (
            message["content"].rpartition("</think>") if message["role"] == "assistant" else ("", "", "")
        )
        if end:
            before, start, thought = thought.rpartition("<think>")
            parts = self.text(before, "assistant turns"), start, self.text(thought, REASONING), end
            marked["content"] = "".join(parts) + self.text(said, "assistant turns")
        else:
            marked["content"] = self.text(message["content"], f"{message['role']} turns")
        thoughts: dict[str, str] = {}  # Logs often hold the same reasoning under two names.
        for key, value in message.items():
            if key in REASONING_KEYS and isinstance(value, str):
                marked[key] = thoughts[value] = thoughts.get(value) or self.text(value, REASONING)
            elif key == "tool_calls":
                marked[key] = self.inside(value)
                self.fields += [("id", call["id"]) for call in value if call.get("id")]
            elif key not in ("role", "content") and value not in ("", [], {}) and (key, value) != ("weight", 0):
                self.fields.append((key, value))
        return marked
