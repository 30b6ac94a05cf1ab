"""What tools and an environment add to a row's conversation."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

from transformers import PreTrainedTokenizerBase

from ..formats import Example, Item, unpack
from ..messages import Message, RowError

# Columns that a rollout adds: what the environment's `reset` returned, and the turns that followed the prompt.
OBSERVATION, TURNS = "__observation__", "__turns__"
ENVIRONMENT = "environment"


def environment_of(cells: Item, known: Collection[str | None]) -> str | None:
    """None unless the rows choose among named environments."""
    if None in known:
        return None
    if (given := str(unpack(cells).get(ENVIRONMENT)).strip()) not in known:
        raise RowError(f"its `{ENVIRONMENT}` is {given}, but the environments are {list(known)}. Correct it.")
    return given


@dataclass(frozen=True)
class TemplateDefaults:
    """What the chat template is given for every row. A row's own `chat_template_kwargs` come first."""

    kwargs: Mapping[str, Any] = field(default_factory=dict)
    tools: Mapping[str | None, list[Message]] = field(default_factory=dict)  # Their schemas, by environment.

    @property
    def columns(self) -> list[str]:
        return [ENVIRONMENT] if self.tools and None not in self.tools else []

    def applied(self, example: Example, cells: Item) -> Example:
        if example.messages is None:
            if self.tools:
                raise RowError("tools need a row with turns. Give `prompt` as a list of messages, or use `question`.")
            return example
        kwargs, messages = {**self.kwargs, **example.template_kwargs}, list(example.messages)
        if self.tools and (tools := self.tools[environment_of(cells, self.tools)]):
            names = {_name(tool) for tool in tools}
            if others := [name for name in map(_name, kwargs.get("tools") or ()) if name not in names]:
                raise RowError(f"its `tools` offer {others}, which the run cannot call. Add those, or drop the column.")
            kwargs["tools"] = tools
        if observation := cells.get(OBSERVATION):
            last = max(i for i, message in enumerate(messages) if message["role"] != "assistant")
            messages[last] = messages[last] | {"content": messages[last]["content"] + observation}
        return replace(example, messages=messages, template_kwargs=kwargs)


def _name(schema: Message) -> str | None:
    return schema.get("function", schema).get("name")


def between_turns(
    tokenizer: PreTrainedTokenizerBase, results: list[Message], kwargs: Mapping[str, Any], stops: Collection[int]
) -> list[int]:
    """The tokens after a turn's stop token, through the tools' `results`, up to the start of the next answer.

    They are cut from a stand-in conversation, so that no earlier token is encoded again.
    """
    specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    mark = uuid4().hex  # It stands for a special token's text, and no result can hold it already.
    results = [each | {"content": _marked(each["content"], specials, mark)} for each in results]
    asked = _calling(results[0]["name"])
    before = tokenizer.apply_chat_template(asked, tokenize=False, **kwargs).rstrip()
    whole = tokenizer.apply_chat_template(asked + results, tokenize=False, add_generation_prompt=True, **kwargs)
    if not whole.startswith(before):
        raise ValueError("The chat template rewrites a tool call once its result follows. Set `chat_template_path`.")
    ids: list[int] = []
    for number, piece in enumerate(whole.split(mark)):
        is_mark = bool(number % 2)  # A result that spells a special token stays text.
        text = specials[int(piece)] if is_mark else piece
        ids += tokenizer.encode(text, add_special_tokens=False, split_special_tokens=is_mark)
    ids = ids[len(tokenizer.encode(before, add_special_tokens=False)) :]
    return ids[1:] if ids and ids[0] in stops else ids


def _calling(name: str) -> list[Message]:
    """No result has this call's id, so a template that looks for one takes each result's own name."""
    call = {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": {}}}
    return [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "", "tool_calls": [call]}]


def end_of_a_call(tokenizer: PreTrainedTokenizerBase, kwargs: Mapping[str, Any], stops: Collection[int]) -> list[int]:
    """The stop token between a call and its result, which need not be the one that ends an answer."""
    turns = [*_calling("Probe1"), {"role": "tool", "name": "Probe2", "content": "Probe3"}]
    text = tokenizer.apply_chat_template(turns, tokenize=False, **kwargs).partition("Probe1")[2].partition("Probe3")[0]
    return [token for token in tokenizer.encode(text, add_special_tokens=False) if token in stops][:1]


def _marked(text: str, specials: list[str], mark: str) -> str:
    found = "|".join(map(re.escape, sorted(specials, key=len, reverse=True)))
    return re.sub(found, lambda match: f"{mark}{specials.index(match[0])}{mark}", text) if specials else text


def results_of(turns: list[Message]) -> list[list[Message]]:
    """The tools' results after each assistant turn."""
    groups: list[list[Message]] = []
    for turn in turns:
        if turn["role"] == "assistant":
            groups.append([])
        else:
            groups[-1].append(turn)
    return groups
