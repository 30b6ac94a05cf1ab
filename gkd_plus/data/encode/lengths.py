"""Token budgets, and cutting a prompt to fit one."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

from ..messages import Message
from .chat import Chat

_NO_LIMIT = 1 << 30
UNBOUNDED = 1 << 20  # As a number of new tokens: a sample takes what its prompt leaves.


@dataclass(frozen=True)
class Budget:
    """`total` bounds a row. `prompt` is the user's bound on its prompt, and `new_tokens` is 0 if nothing generates."""

    total: int | None = None
    prompt: int | None = None
    new_tokens: int = 0
    cuts: bool = True  # False if `total` is the models' own limit. A longer row is then left out.

    def __post_init__(self) -> None:
        if self.length < 2 or (self.prompt is not None and not 0 < self.prompt < self.length):
            raise ValueError(
                f"`max_prompt_length` ({self.prompt}) must be positive and leave room for an answer inside "
                f"`max_length` and both models' positions ({self.total}). Lower the first or raise the second."
            )

    @property
    def length(self) -> int:
        return _NO_LIMIT if self.total is None else self.total

    def prompt_room(self, answer_length: int = 0) -> int:
        """Unless the user has set it, the prompt may have what the answer leaves, and at least half the row."""
        if self.prompt is not None:
            return self.prompt
        if not self.cuts:
            return _NO_LIMIT
        reserved = 1 if self.new_tokens >= UNBOUNDED else self.new_tokens or answer_length
        return max(self.length - reserved, self.length // 2)


def least(*limits: int | None) -> int | None:
    """None stands for no limit."""
    return min(filter(None, limits), default=None)


def position_limit(*configs: Any) -> int | None:
    """The shortest context of the models. Those with relative positions, such as T5, declare none."""
    limits = [getattr(config.get_text_config(), "max_position_embeddings", None) for config in configs if config]
    return min((limit for limit in limits if limit and limit > 0), default=None)


def cut_middle(ids: list[int], room: int) -> list[int]:
    """Instructions and special tokens sit at the two ends of a prompt, so both are kept."""
    return ids if len(ids) <= room else ids[: room // 2] + ids[len(ids) - (room - room // 2) :]


def cut_conversation(chat: Chat, room: int) -> Chat | None:
    """Fit the prompt into `room` tokens, or return None if the template alone needs more.

    The oldest exchanges go first, then the middle of the longest message. The template is applied afterwards, so its
    structure and generation prompt stay whole.
    """
    tokenizer, context = chat.tokenizer, chat.context

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def excess(messages: list[Message]) -> int:
        return len(encode(chat.render(messages, prompt=True))) - room

    if users := [i for i, message in enumerate(context) if message["role"] == "user"]:
        opening = context[: users[0]]
        fitting = bisect_left(users, True, hi=len(users) - 1, key=lambda i: excess(opening + context[i:]) <= 0)
        context = opening + context[users[fitting] :]
    context = list(context)
    contents = [encode(message["content"]) for message in context]
    while (over := excess(context)) > 0:
        longest = max(range(len(context)), key=lambda i: len(contents[i]))
        size = len(contents[longest])
        if size <= 1:
            return None
        others = max((len(ids) for i, ids in enumerate(contents) if i != longest), default=0)
        contents[longest] = cut_middle(contents[longest], max(1, size - over, min(others, size // 2)))
        text = tokenizer.decode(contents[longest], clean_up_tokenization_spaces=False)
        context[longest] = context[longest] | {"content": text.replace("\ufffd", "")}  # A cut may split a character.
    return Chat(tokenizer, context + chat.messages[len(chat.context) :], chat.kwargs, chat.dialect)
