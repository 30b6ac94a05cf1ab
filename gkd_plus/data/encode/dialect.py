"""Chat templates disagree on how a conversation must be spelled. Each template is asked, with a few probes."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import get_training_chat_template

from ..messages import REASONING_KEYS, Message, reasoning_of

TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,30}\]"  # How control tokens are spelled.
REFUSALS = (TemplateError, TypeError, AttributeError, IndexError, KeyError)  # What a template may raise.

_ASKED = {"role": "user", "content": "Probe1"}
_ANSWERED = {"role": "assistant", "content": "Probe2"}
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "Probe3", "arguments": {"key": "Probe4"}}}
_CALLED = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "Probe3", "tool_call_id": "abcdefghi", "content": "Probe5"}


@dataclass(frozen=True)
class Dialect:
    parts: bool = False  # Content is a list of typed parts, as for most vision models.
    json_arguments: bool = False  # A tool call's arguments are JSON text.
    null_content: bool = False  # A turn's tool calls are shown only if its content is None.
    reasoning_key: str | None = None
    inline_reasoning: bool = False  # Reasoning opens the content, inside <think> tags.
    # For a template that does not close an answer: the token on which the model stops, by the next turn's role.
    closers: tuple[tuple[str, str], ...] = ()

    def adapted(self, messages: list[Message]) -> list[Message]:
        return [self._message(dict(message)) for message in messages]

    def finished(self, text: str, messages: list[Message]) -> str:
        """From what the template made of the `messages`."""
        return text

    def closer(self, answer: Message) -> str:
        return dict(self.closers).get("tool" if answer.get("tool_calls") else "user", "")

    def _message(self, message: Message) -> Message:
        if reasoning := reasoning_of(message):
            if self.reasoning_key is not None:
                message.setdefault(self.reasoning_key, reasoning)
            elif self.inline_reasoning and "</think>" not in message["content"]:
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
        if self.json_arguments and "tool_calls" in message:
            message["tool_calls"] = [_with_json_arguments(call) for call in message["tool_calls"]]
        if self.null_content and "tool_calls" in message and not message["content"]:
            message["content"] = None
        elif self.parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message


def _with_json_arguments(call: Message) -> Message:
    function = call.get("function", call)
    function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    return {"type": "function"} | call | {"function": function}


_known: dict[tuple[str, str | None], Dialect] = {}


def dialect_of(tokenizer: PreTrainedTokenizerBase, template: str | None = None) -> Dialect:
    """Of `template`, or else of the tokenizer's own."""
    key = str(template or tokenizer.chat_template), tokenizer.eos_token
    if key not in _known:
        _known[key] = _Probes(tokenizer, template).dialect()
    return _known[key]


def training_template(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """TRL's version of the tokenizer's template for training, if it has one."""
    with suppress(ValueError, *REFUSALS):
        return get_training_chat_template(tokenizer, require_prefix_preservation=False)
    return None


@dataclass(frozen=True)
class _Probes:
    tokenizer: PreTrainedTokenizerBase
    template: str | None

    def render(self, dialect: Dialect, *messages: Message, prompt: bool = False) -> str:
        with suppress(*REFUSALS):
            options = {"chat_template": self.template, "add_generation_prompt": prompt, "tokenize": False}
            return self.tokenizer.apply_chat_template(dialect.adapted(list(messages)), **options)
        return ""

    def dialect(self) -> Dialect:
        spellings = Dialect(), Dialect(parts=True)
        dialect = next((d for d in spellings if self.keeps(d, [_ASKED, _ANSWERED], "Probe1", "Probe2")), Dialect())

        as_text = replace(dialect, json_arguments=True)
        calls = dialect, as_text, replace(as_text, null_content=True)
        dialect = next((d for d in calls if self.keeps(d, [_ASKED, _CALLED], "Probe3", "Probe4")), dialect)

        keys = (key for key in REASONING_KEYS if self.keeps(dialect, [_ASKED, _ANSWERED | {key: "Probe6"}], "Probe6"))
        opens_thinking = self.render(dialect, _ASKED, prompt=True).rstrip().endswith("<think>")
        dialect = replace(dialect, reasoning_key=next(keys, None), inline_reasoning=opens_thinking)
        return replace(dialect, closers=self.closers(dialect))

    def keeps(self, dialect: Dialect, messages: list[Message], *words: str) -> bool:
        text = self.render(dialect, *messages)
        return all(word in text for word in words)

    def closers(self, dialect: Dialect) -> tuple[tuple[str, str], ...]:
        """GLM ends an answer with the tag that opens the next turn, and so writes nothing after the last one."""
        _, found, ending = self.render(dialect, _ASKED, _ANSWERED).rpartition("Probe2")
        eos = self.tokenizer.eos_token or ""
        if not found or re.search(TAG, ending) or (eos and eos in ending):
            return ()
        between = self.render(dialect, _ASKED, _ANSWERED, _ASKED).rpartition("Probe2")[2].partition("Probe1")[0]
        user = tag[0] if (tag := re.match(TAG, between.lstrip())) else eos
        called = self.render(dialect, _ASKED, _CALLED).rstrip()
        answered = self.render(dialect, _ASKED, _CALLED, _RESULT)
        after_call = answered.partition(called[called.rfind("Probe4") :] or "\0")[2]
        return ("user", user), ("tool", tag[0] if (tag := re.match(TAG, after_call.lstrip())) else user)
