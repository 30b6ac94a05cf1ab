"""The tools that a student may call, and their environments. The conventions are TRL's."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import get_json_schema
from trl.chat_template_utils import (
    add_response_schema,
    get_training_chat_template,
    is_chat_template_prefix_preserving,
    supports_tool_calling,
)

from ..config.sampling_options import GenerationOptions
from ..core.own_code import call, loaded
from ..data.encode.episodes import ENVIRONMENT, environment_of
from ..data.formats import FOLDER_COLUMN, Item
from ..data.messages import Message

Tool = Callable[..., object]
Factory = Callable[[], Any]  # Of an environment, which is any object with a `reset`.


class Toolbox:
    """An environment's public methods are its tools. Each of a step's rows has an instance of its own."""

    def __init__(self, tools: Sequence[Tool], factories: Factory | Mapping[str, Factory] | None) -> None:
        self.tools = list(tools)
        if unnamed := [tool for tool in tools if not hasattr(tool, "__name__")]:
            raise ValueError(
                f"The tool {unnamed[0]} has no name. Wrap it in a function with type hints and a docstring."
            )
        self.factories: dict[str | None, Factory] = {}
        if isinstance(factories, Mapping):
            self.factories.update(factories.items())
        elif factories is not None:
            self.factories[None] = factories
        self._pools = {name: [factory()] for name, factory in self.factories.items()}
        for (first,) in self._pools.values():
            if not callable(getattr(first, "reset", None)):
                raise ValueError(f"The environment {type(first).__name__} needs a method `reset(self, **columns)`.")
        self.schemas = {
            name: [_schema(tool) for tool in self.tools_of(pool[0]).values()]
            for name, pool in (self._pools or {None: [None]}).items()
        }

    def tools_of(self, environment: object) -> dict[str, Tool]:
        names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
        own = [getattr(environment, name) for name in names if name not in ("reset", "get_reward") and name[0] != "_"]
        return {tool.__name__: tool for tool in [*self.tools, *own]}

    def environments(self, rows: Sequence[Item]) -> list[Any]:
        """None for each row if there are only tools."""
        if not self.factories:
            return [None] * len(rows)
        names = [environment_of(cells, self.factories) for cells in rows]
        for name, pool in self._pools.items():
            pool += [self.factories[name]() for _ in range(names.count(name) - len(pool))]
        free = {name: iter(pool) for name, pool in self._pools.items()}
        return [next(free[name]) for name in names]

    def reset(self, environment: Any, cells: Item) -> str:
        """What it adds to the prompt."""
        hidden = ["teacher_id", FOLDER_COLUMN, *([] if None in self.factories else [ENVIRONMENT])]
        given = {name: cell for name, cell in cells.items() if name not in hidden}
        try:
            observation = call(environment.reset, **given)
        except Exception as error:
            raised = f"{type(error).__name__}: {error}"
            raise ValueError(
                f"`{type(environment).__name__}.reset` raised {raised}, for the row {given!r:.200}"
            ) from error
        if not isinstance(observation, str | None):
            raise ValueError(f"`{type(environment).__name__}.reset` must return text or None, not {observation!r:.80}.")
        return observation or ""


def _schema(tool: Tool) -> Message:
    try:
        return get_json_schema(tool)
    except Exception as error:
        raise ValueError(f"The tool `{tool.__name__}` needs type hints and a Google-style docstring: {error}") from None


def called(tools: Mapping[str, Tool], asked: Message) -> tuple[Message, bool]:
    """The result as a turn, and whether the call failed. The student is then told why."""
    function = asked.get("function") or {}
    name, failed = str(function.get("name", "unknown")), False
    try:
        if name not in tools:
            raise ValueError(f"Tool {name} not found.")
        result = call(tools[name], **function["arguments"])
    except Exception as error:
        result, failed = {"error": str(error)}, True
    if isinstance(result, list) and result and all(isinstance(x, dict) and x.get("type") for x in result):
        if any(part["type"] != "text" for part in result):
            raise ValueError(f"The tool `{name}` returned a part that is not text. Only text results are supported.")
        result = "".join(part["text"] for part in result)
    return {"role": "tool", "name": _encodable(name), "content": _encodable(str(result))}, failed


def _encodable(text: str) -> str:
    """JSON can spell half of a character, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def toolbox_of(options: GenerationOptions) -> Toolbox | None:
    factory, tools = options.environment_factory, [loaded(each, "tool") for each in options.tools or ()]
    if isinstance(factory, Mapping):
        return Toolbox(tools, {name: loaded(each, "environment") for name, each in factory.items()})
    return Toolbox(tools, loaded(factory, "environment") if factory else None) if tools or factory else None


def template_for_tools(tokenizer: PreTrainedTokenizerBase, owner: str) -> dict[str, str]:
    """What `apply_chat_template` needs so that a later turn leaves the earlier ones as they are."""
    if not supports_tool_calling(tokenizer):
        raise ValueError(
            f"The chat template of {owner} does not show tool calls and their results. Choose a model that was trained "
            "to call tools, or give the student another template with `chat_template_path`."
        )
    return (
        {}
        if is_chat_template_prefix_preserving(tokenizer)
        else {"chat_template": get_training_chat_template(tokenizer)}
    )


def learn_to_parse(tokenizer: PreTrainedTokenizerBase) -> None:
    if getattr(tokenizer, "response_template", None) is None and getattr(tokenizer, "response_schema", None) is None:
        add_response_schema(tokenizer)
