"""The forms in which a model says what comes next, without its logits being computed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from .products import project
from .rows import Block, Logits, Squash, even_blocks


class Targets:
    """What a teacher says about the next token at each of a micro-batch's targets."""

    is_whole = False  # Whether its blocks are `Logits`.
    is_ranked = True  # Whether it knows the teacher's likeliest token.

    @property
    def vocab(self) -> int:
        """The leading columns of the student's head that it can be compared with."""
        raise NotImplementedError

    @property
    def bytes_a_token(self) -> int:
        """What it adds to the memory of a block."""
        return 0

    def has_broken_states(self) -> Tensor:
        """Whether it holds a NaN, or another value that no working model gives."""
        raise NotImplementedError

    def prepared(self, vocab: int, device: torch.device) -> Self:
        """Ready to be compared with the student's first `vocab` columns, which are on that device."""
        return self

    def blocks(self, count: int, size: int) -> Iterator[tuple[slice, Block]]:
        """Of the student's `count` targets, about `size` at a time. A block is valid until the next."""
        raise NotImplementedError

    def part(self, targets: slice) -> "Targets":
        """What it says of those targets alone."""
        raise ValueError(f"`sequence_parallel_size` cannot share a teacher's `{type(self).__name__}` among ranks.")

    def shares(self) -> Mapping[str, tuple[Tensor, "Targets"]]:
        """If several teachers share the targets out: for each id, the indices of its own, and what it says of them."""
        return {}

    def kept(self, heads: dict[str, Any]) -> Self:
        """With its own copy of any head. `heads` holds those copies, so that many micro-batches share them."""
        return self

    def likeliest(self, count: int, vocab: int, device: torch.device) -> Tensor:
        """`[targets]`, on the CPU: which of the first `vocab` tokens the teacher prefers, or -1 if it cannot say."""
        found = torch.full((count,), -1)
        for indices, part in self.shares().values():
            found[indices.cpu()] = part.likeliest(len(indices), vocab, device)
        if self.is_whole:
            for rows, block in self.prepared(min(vocab, self.vocab), device).blocks(count, 64):
                found[rows] = cast(Logits, block).raw.argmax(-1).cpu()
        return found

    def log_softmax(self) -> Tensor:
        """`[tokens, vocab]` in fp32, all at once. The built-in losses never hold that much."""
        raise ValueError(
            "A teacher or a term of your own calls `log_softmax()`, which needs one model's whole distribution over "
            "the student's tokens. A top-k server, `align_tokenizers`, and routed or weighted teachers give none."
        )

    def targets_log_probs(self) -> Tensor:
        """`[targets]`: of each target's own token, if that is all that it holds."""
        raise ValueError("`sampled_token` needs a teacher that gives its log-probability of each target alone.")


@dataclass(frozen=True)
class Projection(Targets):
    """Logits that are not computed yet: `squash(hidden @ weight.T + bias)`.

    `hidden` is `[tokens, width]` and `weight` is `[vocab, width]`. With no weight, `hidden` holds the logits.
    """

    hidden: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    squash: Squash = Squash()

    is_whole = True

    @property
    def vocab(self) -> int:
        return self.hidden.shape[1] if self.weight is None else len(self.weight)

    @property
    def bytes_a_token(self) -> int:
        return self.vocab * self.hidden.element_size()

    def log_softmax(self) -> Tensor:
        raw = self.hidden if self.weight is None else F.linear(self.hidden.to(self.weight), self.weight, self.bias)
        return Logits(raw, self.squash).log_probs()

    def has_broken_states(self) -> Tensor:
        """Whether `hidden` has a NaN or an infinity. Logits may be -inf, but not all of a token's."""
        values = self.hidden.amax(-1) if self.weight is None else self.hidden
        return values.isfinite().all().logical_not()

    def has_broken_head(self) -> bool:
        """This waits for the device. A bias of -inf only rules a token out."""
        extremes = [] if self.weight is None else list(self.weight.aminmax())
        return not all(value.isfinite() for value in extremes + ([] if self.bias is None else [self.bias.amax()]))

    def prepared(self, vocab: int, device: torch.device) -> Self:
        """Cut to the leading `vocab` columns, in the dtype that a linear layer would compute in here."""
        if self.weight is None:
            return replace(self, hidden=self.hidden[:, :vocab].to(device))
        autocast = autocasts(device) and self.weight.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device.type) if autocast else self.weight.dtype
        bias = None if self.bias is None else self.bias[:vocab].to(device, dtype)
        return replace(
            self, hidden=self.hidden.to(device, dtype), weight=self.weight[:vocab].to(device, dtype), bias=bias
        )

    def part(self, targets: slice) -> Self:
        return replace(self, hidden=self.hidden[targets])

    def raw_logits(self, rows: slice, buffer: Tensor) -> Tensor:
        hidden = self.hidden[rows]
        out = buffer[: len(hidden)]
        return out.copy_(hidden) if self.weight is None else project(hidden, self.weight, self.bias, out)

    def blocks(self, count: int, size: int) -> Iterator[tuple[slice, Logits]]:
        buffer = self.hidden.new_empty(size, self.vocab)
        for rows in even_blocks(count, size):
            yield rows, Logits(self.raw_logits(rows, buffer), self.squash)

    def kept(self, heads: dict[str, Any]) -> Self:
        if not heads:
            heads |= {name: x.clone() for name in ("weight", "bias") if (x := getattr(self, name)) is not None}
        return replace(self, **heads)


def autocasts(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
