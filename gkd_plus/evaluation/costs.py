"""What it costs to serve a model: its size, and how fast it wrote its samples."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..generation.settings import Ids
from ..models.loading.compatibility import ModelInfo
from ..models.loading.weights import skeleton


@dataclass
class Pace:
    """Of one rank."""

    tokens: int = 0
    seconds: float = 0.0

    def timed(self, write: Callable[[], Ids]) -> Ids:
        start = time.perf_counter()
        written = write()
        self.seconds += time.perf_counter() - start
        self.tokens += sum(map(len, written))
        return written

    @property
    def tokens_a_second(self) -> float | None:
        return self.tokens / self.seconds if self.tokens else None


def parameters_of(model: ModelInfo | None, kwargs: dict[str, Any]) -> int | None:
    """From its config, so without any adapter. None for a class that transformers does not know."""
    if model is None:
        return None
    try:
        trusted = kwargs.get("trust_remote_code", False)
        return skeleton(model.config, model.image_inputs is not None, trust_remote_code=trusted).num_parameters()
    except ValueError:
        return None
