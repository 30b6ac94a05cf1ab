"""A student or a teacher that is named by the folder or hub id of a PEFT adapter."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import safe_open
from transformers import PreTrainedModel

from .hub import find_file, hub_kwargs

CONFIG, WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_EMBEDDINGS = re.compile(r"(embed_tokens|embed_in|embed_out|wte|word_embeddings|shared|lm_head)(\.\w+)?\.weight$")


@dataclass(frozen=True)
class Adapter:
    name: str
    kwargs: dict[str, Any]
    base: str
    base_kwargs: dict[str, Any]
    trained_tokens: list[int]

    def vocab(self, bases: int) -> int:
        """An adapter that was trained with added tokens holds embeddings of their number, or a row for each of them."""
        if (path := find_file(self.name, WEIGHTS[0], self.kwargs)) is not None:
            with safe_open(path, "pt") as file:
                keys = [key for key in file.keys() if _EMBEDDINGS.search(key) and "lora_" not in key]  # noqa: SIM118
                if keys:
                    return file.get_slice(keys[0]).get_shape()[0]
        return max([bases, *(token + 1 for token in self.trained_tokens)])

    def load(self, load_base: Callable[..., PreTrainedModel], trainable: bool) -> PeftModel:
        base = load_base(self.base, **self.base_kwargs)
        bases = base.config.get_text_config(decoder=True).vocab_size
        if (vocab := self.vocab(bases)) != bases:
            base.resize_token_embeddings(vocab, mean_resizing=False)  # The adapter overwrites the new rows.
        return PeftModel.from_pretrained(base, self.name, is_trainable=trainable, **hub_kwargs(self.kwargs))


def find_adapter(name: str, kwargs: dict[str, Any]) -> Adapter | None:
    """None for a whole model."""
    if find_file(name, "config.json", kwargs) or not (path := find_file(name, CONFIG, kwargs)):
        return None
    config = json.loads(Path(path).read_text())
    if not config.get("base_model_name_or_path"):
        raise ValueError(
            f"The adapter {name} does not name its base model. Load the two yourself, and pass the result."
        )
    # A revision is the adapter's, unless that is a folder, which has none.
    revision = config.get("revision") or (kwargs.get("revision") if Path(name).is_dir() else None)
    base_kwargs = {key: value for key, value in kwargs.items() if key not in ("revision", "subfolder")}
    tokens = config.get("trainable_token_indices") or []
    tokens = [token for each in tokens.values() for token in each] if isinstance(tokens, dict) else tokens
    base_kwargs |= hub_kwargs({"revision": revision})
    return Adapter(name, kwargs, config["base_model_name_or_path"], base_kwargs, tokens)
