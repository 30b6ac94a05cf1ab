"""Encodes rows for `SFTTrainer`. TRL's formats get TRL's masks, and the others a loss on their answers."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix

from ...losses.functional import IGNORE
from ..formats import Example, Item
from ..messages import RowError
from .causal import CausalEncoder
from .chat import Chat, Span
from .dialect import training_template
from .encoder import Draft, Encoded, Tokens

_WITH_LOSS_THROUGHOUT = ("messages", "ShareGPT", "text")
_MARKS_ANSWERS = re.compile(r"\{%-?\s*generation\s*-?%\}")


@dataclass
class SftEncoder(CausalEncoder):
    """It cuts nothing. TRL cuts a row to `cut_at`, and may pack or split the rows."""

    completion_only: bool | None = None
    assistant_only: bool = False
    cut_at: int | None = None

    def read(self, cells: Item) -> Example | None:
        example = super().read(cells)
        if example is None or not self.assistant_only:
            return example
        if example.messages is None and example.input_ids is None:
            raise RowError("`assistant_only_loss` needs a conversation. Leave that option out.")
        template = self._training_template if example.messages else None
        own = {"chat_template": template} if template else {}
        return replace(example, template_kwargs=own | example.template_kwargs)

    @cached_property
    def _training_template(self) -> str | None:
        return training_template(self.tokenizer)

    def draft(self, example: Example) -> Draft:
        draft = super().draft(example)
        if (chat := draft.chat) is None:
            return draft
        asked = chat.render(chat.messages[: example.prompt_turns], prompt=True) if example.prompt_turns else chat.prompt
        return replace(draft, texts=[asked, chat.text if chat.answered else chat.render(chat.messages)])

    def finish(self, example: Example, draft: Draft, tokens: list[Tokens]) -> Encoded:
        if draft.chat is None:
            encoded = self._without_template(example, draft, tokens)
        else:
            labels = self._labels(example, draft.chat, *tokens)
            encoded = Encoded(tokens[1].ids, labels, tokens[0].ids) if set(labels) - {IGNORE} else Encoded()
        encoded.cut_answer = self.cut_at is not None and len(encoded.input_ids) > self.cut_at
        return encoded if encoded.cut_answer else self._within_budget(encoded)

    def _without_template(self, example: Example, draft: Draft, tokens: list[Tokens]) -> Encoded:
        encoded = self._uncut.finish(example, draft, tokens)
        if example.input_ids is not None and encoded.input_ids:
            encoded.labels[0] = example.unpadded(example.labels or example.input_ids)[0]
        elif example.text or (example.completion and self.completion_only is False):
            encoded.labels = list(encoded.input_ids)
        return encoded

    @cached_property
    def _uncut(self) -> CausalEncoder:
        return CausalEncoder(self.tokenizer)

    def _labels(self, example: Example, chat: Chat, prompt: Tokens, whole: Tokens) -> list[int]:
        answers_only = example.format not in (*_WITH_LOSS_THROUGHOUT, "prompt/completion") and self.is_strict
        answers_only &= self.completion_only is not False
        has_answer = any(turn["role"] == "assistant" for turn in chat.messages[example.prompt_turns :])
        if not has_answer and (self.assistant_only or example.format not in _WITH_LOSS_THROUGHOUT):
            raise RowError("it has no answer. Add one, name it in `dataset_columns`, or use GKD with `lmbda=1`.")
        wanted = [True] * len(whole.ids)
        if answers_only or self.assistant_only:
            wanted = self._marked_by_template(chat, whole) or self._in_answers(chat, whole, chat.answers)
        if example.prompt_turns is not None and self.completion_only is not False:
            start = len(commonprefix([prompt.ids, whole.ids]))  # type: ignore[type-var]
            wanted[:start] = [False] * start
        if masked := [each for each in chat.answers if each not in chat.wanted_answers(last_only=False)]:
            if self.is_strict and len(masked) == len(chat.answers):
                return []
            wanted = [
                keep and not drop for keep, drop in zip(wanted, self._in_answers(chat, whole, masked), strict=True)
            ]
        return [token if keep else IGNORE for token, keep in zip(whole.ids, wanted, strict=True)]

    def _in_answers(self, chat: Chat, whole: Tokens, answers: list[Span]) -> list[bool]:
        inside = [False] * len(whole.ids)
        for span in chat.spans_of(answers):
            first, past = self._token_span(chat.text, whole, span)
            inside[first:past] = [True] * (past - first)
        return inside

    def _marked_by_template(self, chat: Chat, whole: Tokens) -> list[bool] | None:
        """With `assistant_only_loss`, TRL follows the template's own markers."""
        template = str(chat.kwargs.get("chat_template") or self.tokenizer.chat_template)
        if not (self.assistant_only and _MARKS_ANSWERS.search(template)):
            return None
        options = chat.kwargs | {"return_dict": True, "return_assistant_tokens_mask": True}
        found = self.tokenizer.apply_chat_template(chat.dialect.adapted(chat.messages), **options)
        return list(map(bool, found["assistant_masks"])) if found["input_ids"] == whole.ids else None
