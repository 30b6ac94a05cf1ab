"""A tokenizer's tokens as bytes. They come from the vocabulary itself, since `decode` repairs and trims text."""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """`pieces[id]` is a token's bytes. It is empty for a special token, and for a column of the head that has no token.

    `stops` are the ids that end a turn, and `owner` names the model in errors.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, head: int, stops: Sequence[int], owner: str) -> None:
        description = _description(tokenizer, owner)
        self.head, self.stops = head, list(stops)
        self.ids: dict[str, int] = {name: i for name, i in tokenizer.get_vocab().items() if i < head}
        self.names = {i: name for name, i in self.ids.items()}
        added, is_byte_level = tokenizer.added_tokens_decoder, _is_byte_level(description)
        self.pieces = [b""] * head
        for i, name in self.names.items():
            if not is_byte_level and (byte := _BYTE_TOKEN.fullmatch(name)):
                self.pieces[i] = bytes.fromhex(byte[1])
            elif i in self.stops or (i in added and added[i].special):
                continue
            elif not is_byte_level:
                self.pieces[i] = name.replace("\u2581", " ").encode()
            elif i in added or not _BYTE_OF.keys() >= set(name):
                self.pieces[i] = name.encode()
            else:
                self.pieces[i] = bytes(_BYTE_OF[character] for character in name)
        self._order = np.array(sorted(range(head), key=self.pieces.__getitem__))
        self._sorted = [self.pieces[i] for i in self._order]
        for token in description["added_tokens"]:
            token["special"] |= token["id"] in self.stops
        self._cutter = Tokenizer.from_str(json.dumps(_within_a_text(description)))
        self._cutter.encode_special_tokens = True  # Text that spells a special token stays text.

    @property
    def width(self) -> int:
        """The head's columns up to its last token."""
        return max(self.names) + 1

    def special(self, name: str | None) -> int | None:
        """The id of the special token of that name, unless it ends a turn."""
        found = self.ids.get(name or "")
        return None if found is None or self.pieces[found] or found in self.stops else found

    def text(self, ids: Sequence[int]) -> bytes:
        return b"".join(self.pieces[i] for i in ids)

    def cut(self, text: bytes) -> list[int]:
        """Its tokens in the middle of a longer text. They need not spell it: a normaliser may have changed it."""
        ids = self._cutter.encode(text.decode(errors="replace"), add_special_tokens=False).ids
        return [i for i in ids if i < self.head]

    def starting_with(self, text: bytes) -> np.ndarray:
        return self._order[prefix_range(self._sorted, text)]


def prefix_range(ordered: Sequence[bytes], prefix: bytes) -> slice:
    first = bisect_left(ordered, prefix)
    return slice(first, bisect_left(ordered, True, first, key=lambda each: not each.startswith(prefix)))


def _description(tokenizer: PreTrainedTokenizerBase, owner: str) -> dict[str, Any]:
    kind = f"a {type(tokenizer).__name__} without a `tokenizer.json`"
    if tokenizer.is_fast:
        description = json.loads(tokenizer.backend_tokenizer.to_str())
        if _is_byte_level(description) or description["model"].get("byte_fallback"):
            return description
        kind = description["model"]["type"]
        kind += " without byte fallback" if kind in ("BPE", "Unigram") else ""
    raise ValueError(
        f"`align_tokenizers` handles byte-level BPE and SentencePiece with byte fallback, but the tokenizer of {owner} "
        f"is {kind}. Choose another model, or train on the teacher's text from `gkd-plus generate`."
    )


def _is_byte_level(description: dict[str, Any]) -> bool:
    model, steps = description["model"], _steps(description["pre_tokenizer"])
    marks_words = model.get("end_of_word_suffix") or model.get("continuing_subword_prefix")
    return model["type"] == "BPE" and not marks_words and any(step["type"] == "ByteLevel" for step in steps)


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Of a normaliser or a pre-tokenizer, which may be a sequence of others."""
    if part is None or part["type"] != "Sequence":
        return [] if part is None else [part]
    return [step for each in part.get("normalizers") or part.get("pretokenizers") or () for step in _steps(each)]


def _within_a_text(description: dict[str, Any]) -> dict[str, Any]:
    """The same tokenizer, without the space that it would put in front of a text."""
    off: dict[str, dict[str, Any]] = {
        "ByteLevel": {"add_prefix_space": False},
        "Metaspace": {"prepend_scheme": "never"},
    }
    cutters = [step | off.get(step["type"], {}) for step in _steps(description["pre_tokenizer"])]
    normalizers = [step for step in _steps(description["normalizer"]) if step["type"] not in ("Prepend", "Strip")]
    return description | {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": cutters},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "truncation": None,
        "padding": None,
    }
