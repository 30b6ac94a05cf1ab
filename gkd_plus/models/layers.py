"""Finds the blocks that a model repeats."""

from torch import nn


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """The members of its outermost `ModuleList`s, such as its decoder layers."""
    stacks = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    outermost = [stack for name, stack in stacks if not any(name.startswith(f"{other}.") for other, _ in stacks)]
    return [layer for stack in outermost for layer in stack if not isinstance(layer, nn.ModuleList | nn.ModuleDict)]
