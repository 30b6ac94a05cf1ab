"""Turns a model's dropout off, wherever the model keeps its rates."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from transformers import PreTrainedConfig

from ..core._compat import shadowed

# PhiMoE's `router_jitter_noise` is no rate: it decides which experts count, in evaluation too.
_RATE = re.compile(r"dropout|layerdrop|pdrop|drop_p(rob|ath)|drop_rate|(?<!router_)jitter_noise")


def _rates(owner: object) -> list[str]:
    return [name for name, value in vars(owner).items() if isinstance(value, float) and _RATE.search(name)]


def turn_dropout_off(model: nn.Module) -> None:
    """Many layers keep a rate as a number, and have no `nn.Dropout`."""
    for module in model.modules():
        for name in ["p"] if isinstance(module, nn.Dropout) else _rates(module):
            setattr(module, name, 0.0)


@contextmanager
def no_dropout_in_config(config: PreTrainedConfig) -> Iterator[None]:
    """A few layers, such as Falcon's, look their rate up as they run. A config that is saved keeps its own rates."""
    with ExitStack() as stack:
        for each in (config, config.get_text_config()):
            for name in _rates(each):
                stack.enter_context(shadowed(each, name, 0.0))
        yield
