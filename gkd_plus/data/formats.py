"""Reads a row in any supported format as an `Example`."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..losses.functional import IGNORE
from ..vision.pictures import Picture
from .findings import NULLS, UNUSED, finding
from .messages import (
    Message,
    RowError,
    as_text,
    has_null_arguments,
    parsed,
    read_message,
    reasoning_of,
    with_system_prompt,
    without_nulls,
)
from .parsing.json_text import MAX_ROW_SIZE, checked_size, loads

MAX_TURNS = 2_000
# How `files.read_file` hands over rows of any shape, and the names of the cells that a mixture keeps of them.
JSON_COLUMN, PLACE_COLUMN, KEEP_COLUMN = "__row__", "__place__", "__keep__"
FOLDER_COLUMN = "__folder__"  # The file's, where the paths of its images start.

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
COLUMNS += ["image", "images"]
# In `dataset_columns`, these two give a text for every row, and name no column.
INSTRUCTION, SYSTEM_PROMPT = FIXED_TEXTS = "fixed_instruction", "fixed_system_prompt"
TEACHERS_ANSWER = "gkd_plus_answer"  # A turn that takes the place of the row's own last answer.
BESIDE_TURNS = ("system", "tools", "functions", "history", "chat_template_kwargs")
_DOLLY = {"context": "input", "response": "output"}  # Its names for Alpaca's columns.
_FIELD = re.compile(r"\{([^{}]+)\}")

Item = Mapping[str, Any]  # A row as a data set holds it.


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
    findings: frozenset[str] = frozenset()
    images: tuple[Picture, ...] = ()  # Each has a mark in the text of the `messages`.

    @property
    def question(self) -> str | None:
        asked = [turn["content"] for turn in self.messages or () if turn["role"] == "user"]
        return asked[-1] if asked else self.prompt

    @property
    def answer(self) -> str | None:
        """The text of the last turn, if it is the assistant's and holds nothing else."""
        if self.messages is None:
            return self.completion
        last = self.messages[-1]
        is_plain = last["role"] == "assistant" and not last.get("tool_calls") and not reasoning_of(last)
        return last["content"] if is_plain else None

    def unpadded(self, values: list[int]) -> list[int]:
        return (
            [v for v, keep in zip(values, self.attention_mask, strict=True) if keep] if self.attention_mask else values
        )


def cells_of(row: Item) -> dict[str, Any]:
    """The row's cells as they were written."""
    if not isinstance(row, Mapping):
        raise RowError(f"a row must be an object with named columns, not {type(row).__name__}.")
    if not row.get(JSON_COLUMN):
        return {
            name: value
            for name, value in row.items()
            if name not in (JSON_COLUMN, PLACE_COLUMN, KEEP_COLUMN, FOLDER_COLUMN)
        }
    cells = loads(row[JSON_COLUMN])
    return {name: cells.get(name) for name in json.loads(row[KEEP_COLUMN])} if row.get(KEEP_COLUMN) else cells


def unpack(row: Item, columns: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The row's filled cells under lower-case names, after `columns` has added its own."""
    cells: dict[str, Any] = {}
    for written, value in cells_of(row).items():
        name = str(written).strip().lower()
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, bool) and row.get(JSON_COLUMN):
            value = json.dumps(value)  # As it was typed.
        if name not in cells or not is_blank(value):
            cells |= {f"{name} (repeated)": cells[name], name: value} if name in cells else {name: value}
    cells |= {name: _mapped(source, cells) for name, source in _of_columns(columns).items()}
    return {name: value for name, value in cells.items() if not is_blank(value)}


def _of_columns(columns: Mapping[str, str] | None) -> dict[str, str]:
    return {name: source for name, source in (columns or {}).items() if name not in FIXED_TEXTS}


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


def mapped_from(columns: Mapping[str, str] | None) -> set[str]:
    """The names of the row's own columns that `columns` reads."""
    return {name.strip().lower() for source in (columns or {}).values() for name in _FIELD.findall(source) or [source]}


def refuse_if_large(cells: list[Any]) -> None:
    if (size := checked_size(cells)) > MAX_ROW_SIZE:
        raise RowError(f"it holds {size:,} characters and the limit is {MAX_ROW_SIZE:,}. Split it or remove it.")


def read_example(
    row: Mapping[str, Any], columns: Mapping[str, str] | None = None, text_field: str = "text"
) -> Example | None:
    """None for a blank row."""
    cells = unpack(row, columns)
    if not cells:
        return None
    fixed, columns, written = columns or {}, _of_columns(columns), cells.pop(TEACHERS_ANSWER, None)
    used = mapped_from(columns)
    if text_field.lower() in cells:
        cells["text"] = cells.pop(text_field.lower())
    is_dolly = not columns and "instruction" in cells and not {"input", "output"} & set(cells)
    if is_dolly and not any(names[0] in cells for names in list(FORMATS.values())[:4]):
        cells = {_DOLLY.get(name, name): value for name, value in cells.items()}
    mapped = [name for name, names in FORMATS.items() if set(names) & set(columns)]
    kind = next((name for name in mapped or FORMATS if FORMATS[name][0] in cells), None)
    if kind is None:
        raise RowError(
            f"the filled columns {list(cells)} match no known format. Provide "
            f"{' or '.join(f'`{FORMATS[name][0]}`' for name in mapped or FORMATS)}, or map your columns with "
            "`dataset_columns`, such as {question: MY_INPUT, answer: MY_OUTPUT}."
        )
    refuse_if_large([cells.get(name) for name in (*FORMATS[kind], *BESIDE_TURNS)])
    example = _example(kind, cells, has_own_nulls=bool(row.get(JSON_COLUMN)))
    used |= {*FORMATS[kind], *example.per_token, *_used_beside_turns(example, cells)}
    unused = {finding(UNUSED, f"the column `{name}`") for name in cells if name not in used}
    if written is not None:
        example = _with_answer(example, read_message(written, 1, has_own_nulls=True))
    if fixed.keys() & FIXED_TEXTS:
        example = _with_fixed_texts(example, fixed.get(INSTRUCTION), fixed.get(SYSTEM_PROMPT))
    return replace(example, findings=example.findings | unused)


def _with_answer(example: Example, answer: Message) -> Example:
    if example.messages is None:
        return replace(example, completion=answer["content"])
    asked = max(place for place, turn in enumerate(example.messages) if turn["role"] != "assistant")
    return replace(example, messages=[*example.messages[: asked + 1], answer])


def _with_fixed_texts(example: Example, instruction: str | None, system_prompt: str | None) -> Example:
    opening = f"{instruction}\n\n" if instruction else ""
    if example.prompt is not None and not system_prompt:
        return replace(example, prompt=opening + example.prompt)
    turns = list(with_system_prompt(example.messages, system_prompt)) if example.messages else []
    first = next((place for place, turn in enumerate(turns) if turn["role"] == "user"), None)
    if first is None:
        raise RowError(
            f"`{INSTRUCTION}` and `{SYSTEM_PROMPT}` need a row with a user's turn. Map its text to `question` in "
            "`dataset_columns`."
        )
    turns[first] = turns[first] | {"content": opening + turns[first]["content"]}
    added = len(turns) - len(example.messages or ())
    return replace(example, messages=turns, prompt_turns=example.prompt_turns and example.prompt_turns + added)


def _used_beside_turns(example: Example, cells: dict[str, Any]) -> list[str]:
    if example.messages is None:
        return []
    used = ["chat_template_kwargs", "tools"]
    if "tools" not in cells and "tools" in example.template_kwargs:
        used.append("functions")
    if example.format == "Alpaca" and _history(cells):
        used.append("history")
    if "system" in cells and example.messages[0]["content"] == as_text(cells["system"], "system"):
        used.append("system")
    return used


def _example(kind: str, cells: dict[str, Any], has_own_nulls: bool) -> Example:
    if kind == "pre-tokenized":
        return _tokens(cells)
    if kind == "text":
        return Example(kind, text=as_text(cells["text"], "text"))
    prompt, completion = (turns_if_any(cells.get(name)) for name in ("prompt", "completion"))
    if kind == "prompt/completion" and not isinstance(prompt, list) and not isinstance(completion, list):
        completion = None if completion is None else as_text(completion, "completion")
        return Example(kind, prompt=as_text(prompt, "prompt"), completion=completion)

    if kind == "prompt/completion":
        asked = _as_turns(prompt, "user")
        example = _conversation(kind, asked + _as_turns(completion, "assistant"), cells, has_own_nulls)
        return replace(example, prompt_turns=len(example.messages or ()) - len(_as_turns(completion, "assistant")))
    if kind == "Alpaca":
        request = "\n\n".join(as_text(cells[name], name) for name in ("instruction", "input") if name in cells)
        turns = _history(cells) + _as_turns(request, "user") + _answer(cells, "output")
    elif kind == "question/answer":
        turns = _as_turns(as_text(cells["question"], "question"), "user") + _answer(cells, "answer")
    else:
        turns = parsed(cells, FORMATS[kind][0], list)
    return _conversation(kind, turns, cells, has_own_nulls)


def turns_if_any(value: Any) -> Any:
    if isinstance(value, str) and re.match(r"\s*\[\s*\{\s*'(role|content)'\s*:", value):
        raise RowError(
            f"its `prompt` or `completion` holds turns as Python prints them ({value[:40]}...), as pandas writes them "
            "into a CSV file. Save the rows as JSONL, or write each such cell with `json.dumps`."
        )
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|content)"', value):
        return parsed({"turns": value}, "turns", list)
    return [value] if isinstance(value, dict) else value


def _as_turns(value: Any, role: str) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [{"role": role, "content": value}]


def _answer(cells: dict[str, Any], name: str) -> list[Any]:
    return _as_turns(as_text(cells[name], name), "assistant") if name in cells else []


def _holds_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) and "name" in each for each in value)


def _history(cells: dict[str, Any]) -> list[Message]:
    """Alpaca's earlier exchanges, as pairs of a question and its answer. Any other `history` is not used."""
    history = cells.get("history")
    if isinstance(history, str) and re.match(r'\s*\[\s*\[\s*"', history):
        history = parsed(cells, "history", list)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return []
    return [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _conversation(kind: str, turns: list[Any], cells: dict[str, Any], has_own_nulls: bool) -> Example:
    """The nulls in a file's JSON are the row's own. Those in a table may only fill up what other rows have."""
    if len(turns) > MAX_TURNS:
        raise RowError(f"it has {len(turns):,} turns and the limit is {MAX_TURNS:,}. Split it or remove it.")
    messages = [read_message(turn, number, has_own_nulls) for number, turn in enumerate(turns, 1)]
    last = messages[-1] if messages else {}
    found = set()
    if last.get("role") == "assistant" and all(
        map(is_blank, (last["content"], last.get("tool_calls"), reasoning_of(last)))
    ):
        fields = (name for name, value in messages.pop().items() if name not in ("role", "weight") and value)
        found = {finding(UNUSED, f"the field `{name}`") for name in fields if name != "content"}
    if all(message["role"] == "assistant" for message in messages):
        raise RowError("the conversation has no prompt. Add a user turn before the answer.")
    if "system" in cells and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(cells["system"], "system")})
    given = cells.get("tools", cells["functions"] if _holds_objects(cells.get("functions")) else [])
    tools = parsed({"tools": given if has_own_nulls else without_nulls(given)}, "tools", list)
    if "tools" not in cells:  # OpenAI's older spelling.
        tools = [{"type": "function", "function": function} for function in tools]
    kwargs = without_nulls(parsed(cells, "chat_template_kwargs", dict)) | ({"tools": tools} if tools else {})
    nulls = any(map(has_null_arguments, turns)) or (not isinstance(given, str) and "'default': None" in repr(given))
    return Example(
        kind, messages, kwargs, findings=frozenset(found | ({NULLS} if nulls and not has_own_nulls else set()))
    )


def _tokens(cells: dict[str, Any]) -> Example:
    ids, labels, *masks = (parsed(cells, name, list) for name in FORMATS["pre-tokenized"])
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
