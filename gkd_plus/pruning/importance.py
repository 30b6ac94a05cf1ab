"""How much each layer, channel, head and neuron does, measured on activations as in Minitron (arXiv 2407.14679)."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..models.replica import inference
from ..types import Row


@dataclass
class Importance:
    """Sums over all tokens, by the name of the module whose input they describe."""

    model: PreTrainedModel
    squares: dict[str, Tensor] = field(default_factory=dict)  # Of each channel. A norm's input is normalised first.
    turns: dict[str, Tensor] = field(default_factory=dict)  # One minus the cosine of a layer's input and output.

    def layers(self) -> Tensor:
        return torch.stack([self.turns[f"model.layers.{i}"] for i in range(len(self.model.model.layers))])

    def channels(self) -> Tensor:
        """Each norm counts the same, however large its weights are."""
        outputs = [
            (squares * self.model.get_submodule(name).weight.float().square()).sqrt()
            for name, squares in self.squares.items()
            if name.endswith("norm")
        ]
        return torch.stack([each / each.sum() for each in outputs]).sum(0)

    def inputs_of(self, name: str) -> Tensor:
        """For a projection back to the hidden width: the squared size of what each input adds."""
        return self.squares[name] * self.model.get_submodule(name).weight.float().square().sum(0)


@torch.no_grad()
def measure(model: PreTrainedModel, rows: Sequence[Row]) -> Importance:
    found = Importance(model)

    def add_squares(name: str, module: nn.Module, args: tuple[Tensor]) -> None:
        values = args[0].flatten(0, -2).float()
        values = F.rms_norm(values, values.shape[-1:]) if name.endswith("norm") else values
        found.squares[name] = found.squares.get(name, 0) + values.square().sum(0)

    def add_turn(name: str, module: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        turn = 1 - F.cosine_similarity(args[0].float(), output.float(), dim=-1)
        found.turns[name] = found.turns.get(name, 0) + turn.sum()

    with ExitStack() as stack, inference(model):
        for name, module in model.named_modules():
            if name.endswith(("o_proj", "down_proj", "layernorm", "model.norm")):
                stack.enter_context(module.register_forward_pre_hook(partial(add_squares, name)))
            elif name.rpartition(".")[0] == "model.layers":
                stack.enter_context(module.register_forward_hook(partial(add_turn, name)))
        for row in rows:
            model.model(input_ids=torch.tensor([row.input_ids], device=model.device), use_cache=False)
    return found
