"""The forms in which a model says what comes next, without its logits being computed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .pooled import Pooling
from .products import project
from .rows import Squash
from .top_k import TopK


@dataclass(frozen=True)
class Projection:
    """Logits that are not computed yet: `squash(hidden @ weight.T + bias)`.

    `hidden` is `[tokens, width]` and `weight` is `[vocab, width]`. With no weight, `hidden` holds the logits.
    """

    hidden: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    squash: Squash = Squash()

    @property
    def vocab(self) -> int:
        return self.hidden.shape[1] if self.weight is None else len(self.weight)

    def has_broken_states(self) -> Tensor:
        """Whether `hidden` has a NaN or an infinity. Logits may be -inf, but not all of a token's."""
        values = self.hidden.amax(-1) if self.weight is None else self.hidden
        return values.isfinite().all().logical_not()

    def has_broken_head(self) -> bool:
        """This waits for the device. A bias of -inf only rules a token out."""
        extremes = [] if self.weight is None else list(self.weight.aminmax())
        return not all(value.isfinite() for value in extremes + ([] if self.bias is None else [self.bias.amax()]))

    def prepared(self, vocab: int) -> "Projection":
        """Cut to the leading `vocab` columns, in the dtype that a linear layer would compute in here."""
        if self.weight is None:
            return replace(self, hidden=self.hidden[:, :vocab])
        device = self.hidden.device
        autocast = autocasts(device) and self.weight.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device.type) if autocast else self.weight.dtype
        bias = None if self.bias is None else self.bias[:vocab].to(device, dtype)
        return Projection(self.hidden.to(dtype), self.weight[:vocab].to(device, dtype), bias, self.squash)

    def raw_logits(self, rows: slice, buffer: Tensor) -> Tensor:
        hidden = self.hidden[rows]
        out = buffer[: len(hidden)]
        return out.copy_(hidden) if self.weight is None else project(hidden, self.weight, self.bias, out)


@dataclass(frozen=True)
class ByTeacher:
    """Several teachers' shares of a micro-batch: for each id, the indices of its targets and its logits for them."""

    parts: Mapping[str, tuple[Tensor, "Targets"]]

    def has_broken_states(self) -> Tensor:
        return torch.stack([targets.has_broken_states() for _, targets in self.parts.values()]).any()


@dataclass(frozen=True)
class Pooled:
    """The logits of a teacher with another tokenizer, for targets of its own, and how those meet the student's."""

    logits: Projection
    pooling: Pooling

    @property
    def vocab(self) -> int:
        """The student's columns that are compared."""
        return self.pooling.tables[0].shape[1]

    def has_broken_states(self) -> Tensor:
        return self.logits.has_broken_states()

    def prepared(self, vocab: int) -> "Pooled":
        """On the pooling's device, and cut to the teacher's own columns, whatever the student's `vocab`."""
        table = self.pooling.tables[1]
        logits = replace(self.logits, hidden=self.logits.hidden.to(table.device))
        return replace(self, logits=logits.prepared(table.shape[1]))


Targets = Projection | TopK | Pooled | ByTeacher  # What a teacher says about the next tokens.


def autocasts(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
