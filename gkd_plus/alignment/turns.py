"""Parses one model's turn into reasoning, content and calls, and writes such a turn in another's template."""

import copy
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import parse_response

from ..data.encode.causal import CausalEncoder
from ..data.encode.chat import Chat
from ..data.encode.dialect import TAG
from ..data.messages import Message, RowError, reasoning_of
from ..generation.toolbox import learn_to_parse

_QUESTION = {"role": "user", "content": "Question"}
_REASONING, _CONTENT, _CALL = "GKD7QR", "GKD7QC", "GKD7QF"


@dataclass(frozen=True)
class Written:
    """A turn's text. It replaces the end of the generation prompt, if that opens or closes the reasoning otherwise."""

    text: str
    replaced: str


class TurnFormat:
    """How a model's template spells a turn."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self._encoder = tokenizer, CausalEncoder(tokenizer)
        self._parser = copy.copy(tokenizer)  # The one that is saved with the student stays as it was.
        with suppress(ValueError):  # TRL does not know the template. Its calls are then read as content.
            learn_to_parse(self._parser)
        probe = self.written({"role": "assistant", "content": _CONTENT, "reasoning_content": _REASONING}, {})
        before, _, rest = probe.text.partition(_REASONING)
        between = rest.partition(_CONTENT)[0].strip()
        closing = tag[0] if (tag := re.match(TAG, between)) else "</think>"
        # What opens the reasoning, what closes it, and what then opens the content.
        self._marks = before.strip() or "<think>", closing, between.removeprefix(closing)

    def text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def is_thinking(self, context: list[int]) -> bool:
        """Whether the template has opened a block of reasoning for the model."""
        return self.text(context[-8:]).rstrip().endswith("<think>")

    def parsed(self, ids: list[int], stop: list[int], context: list[int], tools: list[Message] | None) -> Message:
        """`stop` holds the token after the `ids`, if the turn has ended. The `tools` give the arguments' types."""
        text = self.text(ids)
        turn = {"content": text}
        if getattr(self._parser, "response_template", None) is not None:
            parsed = parse_response(self._parser, ids + stop, context, tools)
            parsed["content"] = parsed["content"].removesuffix(self.text(stop))
            # A parser that misses the end of the prompt takes the context for a part of the turn.
            turn = parsed if len(parsed["content"] + reasoning_of(parsed)) <= len(text) else turn
        reasoning, content = reasoning_of(turn), turn["content"]
        is_open = self.is_thinking(context) and content.strip() == text.strip()
        opening, closing, before_content = self._marks
        if not reasoning and (is_open or content.lstrip().startswith(opening)):
            reasoning, _, content = content.lstrip().removeprefix(opening).partition(closing)
            content = content.removeprefix(before_content).lstrip()
        calls = {"tool_calls": turn["tool_calls"]} if turn.get("tool_calls") else {}
        return {"role": "assistant", "content": content, "reasoning_content": reasoning.strip(), **calls}

    def written(self, turn: Message, kwargs: Mapping[str, Any]) -> Written:
        """Calls are written as JSON after the content, unless the template shows both."""
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        with suppress(RowError):
            marks = [_CALL, *[_CONTENT] * bool(turn["content"].strip())]
            if not calls or all(mark in self._chat(_marked(turn), kwargs).text for mark in marks):
                return self._written(turn, kwargs)
        lines = [turn["content"], *(json.dumps(call, ensure_ascii=False) for call in calls)]
        content = "\n".join(filter(None, lines))
        return self._written({"role": "assistant", "content": content, "reasoning_content": reasoning_of(turn)}, kwargs)

    def _written(self, turn: Message, kwargs: Mapping[str, Any]) -> Written:
        reasoning, chat = reasoning_of(turn), self._chat(turn, kwargs)
        start = chat.spans_of(chat.answers)[0][0]
        text, replaced = chat.text[start:], chat.prompt[start:]
        is_dropped = reasoning and _REASONING not in self._chat(_marked(turn), kwargs).text
        if is_dropped or (replaced.rstrip().endswith("<think>") and "</think>" not in text):
            # The template has no place for reasoning, or leaves it out of a finished turn.
            frame = self._chat({"role": "assistant", "content": _CONTENT}, kwargs)
            if frame.text[start:].lstrip().startswith(_CONTENT):
                text = f"<think>\n{reasoning}\n</think>\n\n{text.lstrip()}"
        elif not reasoning and not text.startswith(replaced):
            replaced = ""  # The prompt has closed an empty block, which the finished turn does not show.
        if text.startswith(replaced):
            text, replaced = text.removeprefix(replaced), ""
        return Written(text, replaced)

    def _chat(self, turn: Message, kwargs: Mapping[str, Any]) -> Chat:
        turn = {key: value for key, value in turn.items() if value or key == "content"}
        chat = self._encoder.conversation_draft([_QUESTION, turn], dict(kwargs)).chat
        assert chat is not None
        return chat


def _marked(turn: Message) -> Message:
    """With a mark for each part, to see which of them a template shows. A part's own text may stand in another too."""
    calls = [call | {"function": call["function"] | {"name": _CALL}} for call in turn.get("tool_calls", ())]
    texts = {"content": turn["content"].strip() and _CONTENT, "reasoning_content": reasoning_of(turn) and _REASONING}
    return {"role": "assistant", **texts, "tool_calls": calls}


def said_in(turn: Message) -> list[str]:
    """What is the turn's own, and no template's: its reasoning, its content, and its calls' names and values."""
    said = [reasoning_of(turn), turn["content"]]
    for call in turn.get("tool_calls", ()):
        arguments = call["function"].get("arguments")
        said += [call["function"]["name"], *(arguments.values() if isinstance(arguments, dict) else [arguments])]
    return [text for each in said if each is not None and (text := str(each).strip())]
