"""From a batch's logits to its next tokens, with the meaning and the order that `generate` gives the settings."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import GenerationConfig, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ..data.batching.padding import pad
from .settings import FILTERS, Ids, Sampling

_WARPERS = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}


def filters_of(config: GenerationConfig) -> dict[str, float]:
    return {name: off if getattr(config, name) is None else getattr(config, name) for name, off in FILTERS.items()}


def draw_by_race(probs: Tensor, generator: torch.Generator) -> Tensor:
    """Each token waits an exponential time at its own rate, and the first wins. `multinomial` would read its input."""
    waits = torch.empty_like(probs).exponential_(generator=generator)
    return (probs / waits.clamp_(min=torch.finfo(probs.dtype).tiny)).argmax(-1)


def draw_by_sums(probs: Tensor, generator: torch.Generator) -> Tensor:
    """For a CPU, where one random number for every token in the vocabulary is slow. This draws one a row."""
    total = probs.cumsum(-1, dtype=torch.float64)
    point = (1 - torch.rand(len(probs), 1, generator=generator, dtype=torch.float64)) * total[:, -1:]
    return torch.searchsorted(total, point)[:, 0]


class Picker:
    """For logits that are `width` wide. A call touches nothing on the host, so a CUDA graph can hold it."""

    def __init__(
        self,
        sampling: Sampling,
        width: int,
        generator: torch.Generator,
        draw: Callable[[Tensor, torch.Generator], Tensor] | None = None,
    ) -> None:
        config, filters = sampling.config, filters_of(sampling.config)
        self.temperature = (config.temperature or 1.0) if config.do_sample else None
        self.penalty, self.generator = filters["repetition_penalty"], generator
        self.warpers = [kind(filters[name]) for name, kind in _WARPERS.items() if filters[name] != FILTERS[name]]
        self.bias = sampling.restrict(torch.zeros(1, width, device=generator.device))
        self.draw = draw or (draw_by_sums if self.bias.is_cpu else draw_by_race)

    def marked(self, so_far: Ids) -> Tensor | None:
        """`[rows, width]`: which tokens each row has. None if there is no repetition penalty, which alone asks."""
        if self.penalty == 1:
            return None
        width = self.bias.shape[1]
        ids = pad(so_far, width).clamp(max=width).to(self.bias.device)  # Padding goes to an extra column.
        return ids.new_zeros(len(ids), width + 1, dtype=torch.bool).scatter_(1, ids, True)[:, :-1]

    def __call__(self, logits: Tensor, seen: Tensor | None, last: Tensor | None = None) -> Tensor:
        """`seen` comes from `marked`. The rows' `last` tokens are added to it."""
        # Broken weights must reach the loss, which names the step on every rank, and not crash this rank here.
        logits = logits.float().nan_to_num(0.0).add_(self.bias)
        if seen is not None:
            if last is not None:
                seen.scatter_(1, last[:, None], True)
            penalized = torch.where(logits < 0, logits * self.penalty, logits / self.penalty)
            logits = torch.where(seen, penalized, logits)
        if self.temperature is None:
            return logits.argmax(-1)
        logits = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        for warper in self.warpers:
            logits = warper(None, logits)
        return self.draw(logits.softmax(-1), self.generator)
