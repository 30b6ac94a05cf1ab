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
_REASONING, _CONTENT = "GKD7QR", "GKD7QC"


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
        """Calls that the template cannot show are written as JSON, after the content."""
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        with suppress(RowError):
            written = self._written(turn, kwargs)
            if all(call["name"] in written.text for call in calls):
                return written
        lines = [turn["content"], *(json.dumps(call, ensure_ascii=False) for call in calls)]
        content = "\n".join(filter(None, lines))
        return self._written({"role": "assistant", "content": content, "reasoning_content": reasoning_of(turn)}, kwargs)

    def _written(self, turn: Message, kwargs: Mapping[str, Any]) -> Written:
        reasoning, turn = reasoning_of(turn), {key: value for key, value in turn.items() if value or key == "content"}
        chat = self._chat(turn, kwargs)
        start = chat.spans_of(chat.answers)[0][0]
        text, replaced = chat.text[start:], chat.prompt[start:]
        if reasoning not in text or (replaced.rstrip().endswith("<think>") and "</think>" not in text):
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
        chat = self._encoder.conversation_draft([_QUESTION, turn], dict(kwargs)).chat
        assert chat is not None
        return chat
