"""What `GKDTrainer` and `SFTTrainer` need in order to build on TRL's `SFTTrainer`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._compat import shadowed
from ..data.flat import takes_row_index
from ..data.layouts import CausalLayout
from ..generation.decoding import can_decode


@contextmanager
def around_trl_init(model: Any, args: Any) -> Iterator[None]:
    """Undo two things that serve only TRL's own loss: its refusal of LoRA on the head, and its patched `forward`."""
    core = model.get_base_model() if hasattr(model, "get_base_model") else model
    real_head, forward = core.get_output_embeddings, vars(core).get("forward")

    def bare_head() -> Any:
        return getattr(real_head(), "base_layer", real_head())

    # The model is already loaded with these, and TRL would warn that they are ignored.
    with shadowed(core, "get_output_embeddings", bare_head), shadowed(args, "model_init_kwargs", None):
        yield
    vars(core).pop("forward", None)
    if forward is not None:
        core.forward = forward


def choose_padding(layout: CausalLayout, args: Any, *models: Any) -> None:
    """Go padding-free where attention skips the other rows at no cost, or where the user asks for it."""
    models = tuple(model for model in models if model is not None)
    configs = [model.config.get_text_config() for model in models]
    flash = all("flash" in (config._attn_implementation or "") for config in configs)
    # Recurrent layers and ALiBi do not see where one row ends and the next begins.
    separable = all(map(can_decode, (getattr(model, "student", model) for model in models)))
    layout.pad_to_multiple_of = args.pad_to_multiple_of
    layout.row_index = separable and all(takes_row_index(model.config) for model in models)
    layout.padding_free = separable and (flash or layout.row_index or args.padding_free)
