"""Reads a row in any supported format as an `Example`."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..losses.functional import IGNORE

MAX_ROW_SIZE = 4_000_000  # Characters, or token ids.
MAX_TURNS = 2_000
JSON_COLUMN, PLACE_COLUMN = "__row__", "__place__"  # How `files.read_file` hands over rows of any shape.

# Each format's columns, in order of precedence. The first column identifies the format.
FORMATS = {
    "pre-tokenized": ("input_ids", "labels", "completion_mask", "assistant_masks", "attention_mask"),
    "messages": ("messages",),
    "ShareGPT": ("conversations",),
    "prompt/completion": ("prompt", "completion"),
    "Alpaca": ("instruction", "input", "output"),
    "question/answer": ("question", "answer"),
    "text": ("text",),
}
COLUMNS = [*(name for names in FORMATS.values() for name in names), "system", "tools", "chat_template_kwargs"]
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
_FIELD = re.compile(r"\{([^{}]+)\}")

Message = dict[str, Any]
Item = Mapping[str, Any]  # A row as a data set holds it.


class RowError(ValueError):
    """A row that cannot be used."""


@dataclass(frozen=True)
class Example:
    """One of: a conversation, a `prompt` with an optional `completion`, plain `text`, or token ids."""

    format: str
    messages: list[Message] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    prompt_turns: int | None = None  # How many of the messages came from a `prompt` column.
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    input_ids: list[int] | None = None
    labels: list[int] | None = None
    attention_mask: list[int] | None = None
    per_token: dict[str, list[float]] = field(default_factory=dict)  # Beside token ids: a number for each label.

    def unpadded(self, values: list[int]) -> list[int]:
        return (
            [v for v, keep in zip(values, self.attention_mask, strict=True) if keep] if self.attention_mask else values
        )


def cells_of(row: Item) -> dict[str, Any]:
    """The row's cells as they were written."""
    if not isinstance(row, Mapping):
        raise RowError(f"a row must be an object with named columns, not {type(row).__name__}.")
    return json.loads(row[JSON_COLUMN]) if row.get(JSON_COLUMN) else dict(row)


def unpack(row: Item, columns: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The row's filled cells under lower-case names, after `columns` has added its own."""
    cells = {str(name).strip().lower(): value for name, value in cells_of(row).items()}
    cells |= {name: _mapped(source, cells) for name, source in (columns or {}).items()}
    cells = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in cells.items()}
    return {name: value for name, value in cells.items() if not is_blank(value)}


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value) or (isinstance(value, list) and not value)


def _mapped(source: str, cells: dict[str, Any]) -> Any:
    def cell(name: str) -> Any:
        if name.strip().lower() not in cells:
            raise RowError(f"`dataset_columns` uses the column {name!r}, but the row has only {list(cells)}.")
        return cells[name.strip().lower()]

    if not _FIELD.search(source):
        return cell(source)
    return _FIELD.sub(lambda match: "" if is_blank(cell(match[1])) else as_text(cell(match[1]), match[1]), source)


def read_example(
    row: Mapping[str, Any], columns: Mapping[str, str] | None = None, text_field: str = "text"
) -> Example | None:
    """None for a blank row."""
    cells = unpack(row, columns)
    if not cells:
        return None
    if text_field.lower() in cells:
        cells["text"] = cells[text_field.lower()]
    mapped = [name for name, names in FORMATS.items() if set(names) & set(columns or ())]
    kind = next((name for name in mapped or FORMATS if FORMATS[name][0] in cells), None)
    if kind is None:
        raise RowError(
            f"the filled columns {list(cells)} match no known format. Provide "
            f"{' or '.join(f'`{FORMATS[name][0]}`' for name in mapped or FORMATS)}, or map your columns with "
            "`dataset_columns`, such as {question: MY_INPUT, answer: MY_OUTPUT}."
        )
    if (size := _size([cells.get(name) for name in (*FORMATS[kind], "system", "tools")])) > MAX_ROW_SIZE:
        raise RowError(f"it holds {size:,} characters and the limit is {MAX_ROW_SIZE:,}. Split it or remove it.")
    if kind == "pre-tokenized":
        return _tokens(cells)
    if kind == "text":
        return Example(kind, text=as_text(cells["text"], "text"))
    prompt, completion = (_turns_if_any(cells.get(name)) for name in ("prompt", "completion"))
    if kind == "prompt/completion" and not isinstance(prompt, list) and not isinstance(completion, list):
        completion = None if completion is None else as_text(completion, "completion")
        return Example(kind, prompt=as_text(prompt, "prompt"), completion=completion)

    if kind == "prompt/completion":
        asked = _as_turns(prompt, "user")
        example = _conversation(kind, asked + _as_turns(completion, "assistant"), cells)
        return replace(example, prompt_turns=len(example.messages or ()) - len(_as_turns(completion, "assistant")))
    if kind == "Alpaca":
        request = "\n\n".join(as_text(cells[name], name) for name in ("instruction", "input") if name in cells)
        turns = _as_turns(request, "user") + _answer(cells, "output")
    elif kind == "question/answer":
        turns = _as_turns(as_text(cells["question"], "question"), "user") + _answer(cells, "answer")
    else:
        turns = _parsed(cells, FORMATS[kind][0], list)
    return _conversation(kind, turns, cells)


def _size(value: Any) -> int:
    if isinstance(value, list):
        return len(value) if value and isinstance(value[0], int) else sum(map(_size, value))
    return sum(map(_size, value.values())) if isinstance(value, dict) else len(value) if isinstance(value, str) else 0


def as_text(value: Any, name: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(part.get("text") or "" for part in value)
    if not isinstance(value, str | int | float):
        raise RowError(f"`{name}` must be text, but is {str(value)[:80]}.")
    return str(value)


def _parsed(cells: dict[str, Any], name: str, kind: type) -> Any:
    """A list or object, which a CSV file can only hold as JSON text."""
    value = cells.get(name, kind())
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise RowError(f"`{name}` is text that is not valid JSON ({error}). It must be a {kind.__name__}.") from None
    if not isinstance(value, kind):
        raise RowError(f"`{name}` must be a {kind.__name__}, but is {str(value)[:80]}.")
    return value


def _turns_if_any(value: Any) -> Any:
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|content)"', value):
        return _parsed({"turns": value}, "turns", list)
    return [value] if isinstance(value, dict) else value


def _as_turns(value: Any, role: str) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [{"role": role, "content": value}]


def _answer(cells: dict[str, Any], name: str) -> list[Any]:
    return _as_turns(as_text(cells[name], name), "assistant") if name in cells else []


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _message(turn: Any, number: int) -> Message:
    message = {key.lower(): value for key, value in _without_nulls(turn).items()} if isinstance(turn, dict) else {}
    role = str(message.pop("from", message.get("role"))).strip().lower()
    content = as_text(message.pop("value", message.get("content", "")), f"content of turn {number}")
    if role == "function_call":
        calls = json.loads(content) if content.lstrip()[:1] in "[{" else content
        calls = calls if isinstance(calls, list) else [calls]
        role, content, message["tool_calls"] = "assistant", "", [{"type": "function", "function": c} for c in calls]
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise RowError(f"turn {number} is {str(turn)[:80]}. It needs a `role` out of {_KNOWN_ROLES} and a `content`.")
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
        if not content and role == "user":
            raise RowError(f"turn {number} is {str(turn)[:80]}. Its text must be under `content`.")
    for call in message.get("tool_calls", ()):
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict):
            raise RowError(f"turn {number} has the tool call {str(call)[:80]}. It needs a `name` and `arguments`.")
        function["arguments"] = _parsed(function, "arguments", dict)  # Chat templates expect an object here.
    return message | {"role": role, "content": content}


def _conversation(kind: str, turns: list[Any], cells: dict[str, Any]) -> Example:
    if len(turns) > MAX_TURNS:
        raise RowError(f"it has {len(turns):,} turns and the limit is {MAX_TURNS:,}. Split it or remove it.")
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    if (
        messages
        and messages[-1]["role"] == "assistant"
        and all(is_blank(messages[-1].get(key)) for key in ("content", "tool_calls", "reasoning_content", "thinking"))
    ):
        messages.pop()
    if all(message["role"] == "assistant" for message in messages):
        raise RowError("the conversation has no prompt. Add a user turn before the answer.")
    if "system" in cells and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(cells["system"], "system")})
    kwargs = _parsed(cells, "chat_template_kwargs", dict) | {"tools": _parsed(cells, "tools", list) or None}
    return Example(kind, messages, _without_nulls(kwargs))


def _tokens(cells: dict[str, Any]) -> Example:
    ids, labels, *masks = (_parsed(cells, name, list) for name in FORMATS["pre-tokenized"])
    if not all(isinstance(i, int) and i >= 0 for i in ids) or not all(isinstance(i, int) for i in labels):
        raise RowError("`input_ids` and `labels` must be flat lists of token ids.")
    if any(mask and len(mask) != len(ids) for mask in masks):
        raise RowError(f"each mask must have one entry for each of the {len(ids)} `input_ids`.")
    for mask in filter(None, masks[:2]):
        labels = [label if keep else IGNORE for label, keep in zip(labels or ids, mask, strict=True)]
    per_token = {
        name: values
        for name, values in cells.items()
        if name not in FORMATS["pre-tokenized"]
        and isinstance(values, list)
        and len(values) == len(labels or ids)
        and all(isinstance(value, int | float) for value in values)
    }
    mask = masks[2] or None
    return Example("pre-tokenized", input_ids=ids, labels=labels or None, attention_mask=mask, per_token=per_token)
