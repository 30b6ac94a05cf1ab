"""The vision tower of a vision-language model: all of it but the language model and its head."""

from transformers import PreTrainedModel


def tower_names(model: PreTrainedModel) -> list[str]:
    """Of its outermost modules, with the connector. Empty for a model that has no `vision_config`."""
    if getattr(model.config, "vision_config", None) is None:
        return []
    text = model.get_decoder(), model.get_output_embeddings()
    kept = [f"{name}." for name, module in model.named_modules() if any(module is each for each in text)]
    names: list[str] = []
    for name in (f"{name}." for name, _ in model.named_modules() if name):
        if not name.startswith((*kept, *names)) and not any(each.startswith(name) for each in kept):
            names.append(name)
    return [name.removesuffix(".") for name in names]
