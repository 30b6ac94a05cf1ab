"""From a batch's logits to its next tokens, with the meaning and the order that `generate` gives the settings."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import GenerationConfig, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ..data.padding import pad

FILTERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}  # Each with the value that turns it off.
_WARPERS = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}


def filters_of(config: GenerationConfig) -> dict[str, float]:
    return {name: off if getattr(config, name) is None else getattr(config, name) for name, off in FILTERS.items()}


class Picker:
    """`seen` are each row's tokens so far, and `logits` the first that it will be given."""

    def __init__(
        self,
        config: GenerationConfig,
        restrict: Callable[[Tensor], Tensor],
        seen: list[list[int]],
        logits: Tensor,
        seed: int,
    ) -> None:
        filters = filters_of(config)
        self.config, self.restrict, self.penalty = config, restrict, filters["repetition_penalty"]
        self.warpers = [kind(filters[name]) for name, kind in _WARPERS.items() if filters[name] != FILTERS[name]]
        self.generator = torch.Generator(logits.device).manual_seed(seed)
        self.seen: Tensor | None = None
        if self.penalty != 1:  # Padding goes to an extra column.
            ids = pad(seen, logits.shape[1]).clamp(max=logits.shape[1]).to(logits.device)
            self.seen = logits.new_zeros(len(seen), logits.shape[1] + 1, dtype=torch.bool).scatter_(1, ids, True)[
                :, :-1
            ]

    def keep(self, rows: Tensor) -> None:
        self.seen = None if self.seen is None else self.seen[rows]

    def __call__(self, logits: Tensor, last: Tensor | None = None) -> Tensor:
        # Broken weights must reach the loss, which names the step on every rank, and not crash this rank here.
        logits = self.restrict(logits.float().nan_to_num(0.0))
        if self.seen is not None:
            if last is not None:
                self.seen.scatter_(1, last[:, None], True)
            penalized = torch.where(logits < 0, logits * self.penalty, logits / self.penalty)
            logits = torch.where(self.seen, penalized, logits)
        if not self.config.do_sample:
            return logits.argmax(-1)
        logits = (logits - logits.amax(-1, keepdim=True)) / (self.config.temperature or 1.0)
        for warper in self.warpers:
            logits = warper(None, logits)
        probs = logits.softmax(-1)
        if not probs.is_cpu:
            return torch.multinomial(probs, 1, generator=self.generator)[:, 0]
        # On a CPU `multinomial` draws one number for every token in the vocabulary. This draws one a row.
        total = probs.cumsum(-1, dtype=torch.float64)
        point = (1 - torch.rand(len(probs), 1, generator=self.generator, dtype=torch.float64)) * total[:, -1:]
        return torch.searchsorted(total, point)[:, 0]
