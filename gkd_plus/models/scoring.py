"""Runs a student or a teacher on a packed micro-batch, and hands over what was asked of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..losses.targets import Projection
from ..types import LOGITS, ROUTER_LOSS, STATES, WHOLE_LOGITS, Packed, Scores
from .head import HeadReader, check_head


@dataclass
class Scorer:
    model: nn.Module
    role: str = "student"
    head: HeadReader | None = None  # Found at the first use: a ZeRO-3 model cannot run until the engine has wrapped it.

    def __call__(
        self, wrapped: nn.Module, packed: Packed, names: frozenset[str], use: Callable[[Scores], list[Tensor]]
    ) -> Tensor:
        """The sum of all that `use` returns. It gets the logits at the model's head, and the other `names` at its end.

        Both happen inside one call of `wrapped`, which is the model or a wrapper around it.
        """
        if self.head is None:
            self.head = check_head(self.model, packed.labels.device, self.role)
        inputs = dict(packed.inputs)
        if any(name.startswith(STATES) for name in names):
            inputs["output_hidden_states"] = True
        if ROUTER_LOSS in names:
            inputs["output_router_logits"] = True

        def at_head(logits: Projection) -> Tensor:
            losses = use(Scores(logits))
            return sum(losses[1:], losses[0]) if losses else logits.hidden.new_zeros(())

        def at_end(total: Tensor, outputs: Mapping[str, Any]) -> Tensor:
            values = {name: _read(name, outputs, packed) for name in sorted(names - {LOGITS})}
            return sum((loss.to(total.device) for loss in use(Scores(values=values))), total.float())

        head = HeadReader(self.model, None) if WHOLE_LOGITS in names else self.head
        return head(wrapped, inputs, packed.places["layers"].select, at_head, at_end)


def _read(name: str, outputs: Mapping[str, Any], packed: Packed) -> Tensor:
    if name == WHOLE_LOGITS:
        return outputs["logits"][:, -packed.places["layers"].length :]
    if name == ROUTER_LOSS:
        return outputs["aux_loss"]
    if not name.startswith(f"{STATES}/"):
        raise ValueError(f"A term asks a model for {name!r}. Ask for `LOGITS`, `ROUTER_LOSS` or a `layer_name`.")
    _, stack, index = name.split("/")
    if stack == "encoder_layers":
        states = outputs["encoder_hidden_states"]
    else:
        states = outputs.get("decoder_hidden_states") or outputs["hidden_states"]
    return packed.places[stack].select(states[int(index) + 1])  # Entry 0 is the embeddings.
