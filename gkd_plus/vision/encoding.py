"""Encodes rows that may hold images."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from ..data.encode.causal import CausalEncoder
from ..data.encode.chat import Chat
from ..data.encode.dialect import Dialect, dialect_of
from ..data.encode.encoder import Draft, Encoded, Tokens
from ..data.encode.lengths import cut_conversation
from ..data.formats import Example, Item
from ..data.messages import Message, RowError
from .image_inputs import ImageInputs
from .pictures import Picture
from .reading import MARK, ImageReader, has_images, marked_images, without_marks


@dataclass(frozen=True)
class _ImageDialect(Dialect):
    """A mark goes to the template as an image part, and its placeholder then becomes the image's own text."""

    placeholder: str = ""
    texts: tuple[str, ...] = ()

    def adapted(self, messages: list[Message]) -> list[Message]:
        return [
            usual | {"content": _parts(message["content"])} if MARK.search(message["content"]) else usual
            for message, usual in zip(messages, super().adapted(messages), strict=True)
        ]

    def finished(self, text: str, messages: list[Message]) -> str:
        first, *rest = text.split(self.placeholder)
        if len(rest) != len(numbers := marked_images(messages)):
            raise RowError(
                f"the chat template writes {self.placeholder} {len(rest)} times for {len(numbers)} images. Remove it "
                "from the text, and put images only into user turns."
            )
        return first + "".join(self.texts[number] + after for number, after in zip(numbers, rest, strict=True))


def _parts(content: str) -> list[dict[str, str]]:
    pieces = filter(None, MARK.split(content))
    return [{"type": "image"} if MARK.match(each) else {"type": "text", "text": each} for each in pieces]


@dataclass(frozen=True)
class NoImages:
    """Checks the rows of a model that cannot be given images in this run."""

    mapped: Mapping[str, str] | None
    why: str = "the run was set up for text. Put such a row among the trainer's first rows."

    columns = ()

    def __call__(self, cells: Item, encoded: Encoded) -> set[str]:
        if has_images(cells, self.mapped):
            raise RowError(f"it has an image, but {self.why}")
        return set()


@dataclass
class VisionEncoder(CausalEncoder):
    """A model without `image_inputs` gets only the text. An image is never cut, nor dropped with an old turn."""

    image_inputs: ImageInputs | None = None
    reader: ImageReader = ImageReader()

    def read(self, cells: Item) -> Example | None:
        if (example := self.reader.read(cells, self.columns, self.text_field)) is None:
            return None
        if self.image_inputs is None and example.messages is not None:
            example = replace(example, messages=without_marks(example.messages), images=())
        return self.defaults.applied(example, cells)

    def images_of(self, cells: Item) -> tuple[Picture, ...]:
        example = self.read(cells)
        return () if example is None else example.images

    def stamp(self, rows: Iterable[Item]) -> str:
        digest = xxhash.xxh3_64()
        for row in rows:
            with suppress(ValueError, OSError):  # Encoding names such a row.
                for stat in (each.source.stat() for each in self.images_of(row) if isinstance(each.source, Path)):
                    digest.update(f"{stat.st_size} {stat.st_mtime_ns} ".encode())
        return digest.hexdigest()

    def draft(self, example: Example) -> Draft:
        if not example.images or example.messages is None or self.image_inputs is None:
            return super().draft(example)
        usual = vars(dialect_of(self.tokenizer, example.template_kwargs.get("chat_template")))
        texts = self.image_inputs.texts_of(example.images)
        dialect = _ImageDialect(**usual, placeholder=self.image_inputs.placeholder, texts=texts)
        chat = Chat(self.tokenizer, example.messages, example.template_kwargs, dialect)
        found = self._audit(Chat(self.tokenizer, without_marks(example.messages), example.template_kwargs))
        return Draft([chat.prompt, chat.text], chat, found | self._findings_about_turns(chat))

    def _cut(self, chat: Chat, room: int) -> Chat | None:
        shorter, wanted = cut_conversation(chat, room), marked_images(chat.messages)
        if wanted and (shorter is None or marked_images(shorter.messages) != wanted):
            raise RowError(
                f"with its images the prompt has {len(self.tokenize([chat.prompt])[0].ids):,} tokens, and there is "
                f"room for {room:,}. Raise `max_length`, or spend fewer tokens on an image with `processor_kwargs`."
            )
        return shorter

    def finish(self, example: Example, draft: Draft, tokens: list[Tokens]) -> Encoded:
        encoded = super().finish(example, draft, tokens)
        if self.image_inputs is None or not encoded.input_ids:
            return encoded
        own = (
            self.tokenize(list(draft.chat.dialect.texts))
            if draft.chat and isinstance(draft.chat.dialect, _ImageDialect)
            else []
        )
        wanted, found = (
            sum(each.ids.count(self.image_inputs.image_id) for each in own),
            encoded.input_ids.count(self.image_inputs.image_id),
        )
        if found > wanted:
            token = self.tokenizer.convert_ids_to_tokens(self.image_inputs.image_id)
            raise RowError(
                f"its text holds {token}, which stands for an image that it lacks. Add the image, or remove that."
            )
        if found < wanted:
            raise RowError("`max_length` would cut into one of its images. Raise it.")
        return encoded

    def _shared_ids(self, encoded: Encoded) -> set[int]:
        """Each teacher encodes the prompt for itself."""
        return set(encoded.labels)
