"""Plans a run whose student calls tools."""

from collections.abc import Mapping

from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import (
    add_response_schema,
    get_training_chat_template,
    is_chat_template_prefix_preserving,
    supports_tool_calling,
)

from ..own_code import loaded
from ..rollouts.toolbox import Toolbox
from .options import GenerationOptions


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
