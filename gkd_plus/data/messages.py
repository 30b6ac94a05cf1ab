"""The turns of a conversation, from any of their usual spellings."""

import copy
import json
from typing import Any

from .parsing.json_text import checked_size, loads

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")


class RowError(ValueError):
    """A row that cannot be used."""


def as_text(value: object, name: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(part.get("text") or "" for part in value)
    if isinstance(value, list) and any(isinstance(part, dict) and "image" in str(part.get("type")) for part in value):
        raise RowError(
            f"`{name}` holds an image, which this run cannot take. See docs/guides/vision.md for the runs that can."
        )
    if not isinstance(value, str | int | float):
        raise RowError(f"`{name}` must be text, but is {str(value)[:80]}.")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def parsed(cells: dict[str, Any], name: str, kind: type) -> Any:
    """A list or object, which a CSV file can only hold as JSON text."""
    value = cells.get(name, kind())
    if isinstance(value, str):
        try:
            value = loads(value)
        except json.JSONDecodeError as error:
            raise RowError(
                f"`{name}` is text that is not valid JSON ({error}). It must be a {kind.__name__}."
            ) from None
        checked_size(value)
    if not isinstance(value, kind):
        raise RowError(f"`{name}` must be a {kind.__name__}, but is {str(value)[:80]}.")
    return value


def without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str) and message[key]), "")


def with_system_prompt(turns: list[Message], prompt: str | None) -> list[Message]:
    """It goes before any that the conversation has."""
    if not prompt:
        return turns
    if turns[0]["role"] in ("system", "developer"):
        return [turns[0] | {"content": f"{prompt}\n\n{turns[0]['content']}"}, *turns[1:]]
    return [{"role": "system", "content": prompt}, *turns]


def is_masked(message: Message) -> bool:
    return message.get("weight") == 0


def has_null_arguments(turn: object) -> bool:
    calls = turn.get("tool_calls") if isinstance(turn, dict) else None
    functions = (
        [call.get("function") or call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
    )
    arguments = [function.get("arguments") for function in functions if isinstance(function, dict)]
    return arguments != without_nulls(arguments)


def read_message(turn: object, number: int, has_own_nulls: bool = False) -> Message:
    """Its `content` is text, its tool calls have parsed `arguments`, and a turn without a loss has a `weight` of 0."""
    given = (copy.deepcopy(turn) if has_own_nulls else without_nulls(turn)) if isinstance(turn, dict) else {}
    message = {key.lower(): value for key, value in given.items() if value is not None}
    role = str(message.pop("from", message.get("role"))).strip().lower()
    if "value" in message and message.get("content") not in (None, "", message["value"]):
        message["content (beside value)"] = message["content"]  # So that it is named as unused.
    content = as_text(message.pop("value", message.get("content", "")), f"content of turn {number}")
    if role == "function_call":
        calls = loads(content) if content.lstrip()[:1] in "[{" else content
        calls = calls if isinstance(calls, list) else [calls]
        role, content, message["tool_calls"] = "assistant", "", [{"type": "function", "function": c} for c in calls]
    if message.get("function_call") and not message.get("tool_calls"):  # OpenAI's older spelling.
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise RowError(f"turn {number} is {str(turn)[:80]}. It needs a `role` out of {_KNOWN_ROLES} and a `content`.")
    if message.get("tool_calls"):
        message["tool_calls"] = [_call(call, number) for call in parsed(message, "tool_calls", list)]
    else:
        message.pop("tool_calls", None)
        if not content and role == "user" and (message.get("content") != "" or len(message) > 2):
            raise RowError(f"turn {number} is {str(turn)[:80]}. Its text must be under `content`.")
    _settle_weight(message, role)
    return message | {"role": role, "content": content}


def _call(call: object, number: int) -> Message:
    call = _filled(call)
    function = _filled(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict):
        raise RowError(f"turn {number} has the tool call {str(call)[:80]}. It needs a `name` and `arguments`.")
    function["arguments"] = parsed(function, "arguments", dict)  # Most chat templates expect an object here.
    return call | {"function": function} if "function" in call else function


def _filled(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def _settle_weight(message: Message, role: str) -> None:
    """A flag that asks for what cannot be done, such as a loss on a user's turn, stays and is named as unused."""
    masked = False
    for key in ("weight", "loss", "train"):
        flag = str(message.get(key)).lower()
        if flag in ("0", "0.0", "false"):
            masked = True
            del message[key]
        elif flag in ("1", "1.0", "true") and role == "assistant":
            del message[key]
    if masked and role == "assistant":
        message["weight"] = 0
