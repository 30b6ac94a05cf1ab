"""What a model is, from its config and its weights. Its name says nothing of that."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ...core._compat import HUB_KEYS, checkpoint_files
from ...core.distributed import full_shape, full_tensor, is_sharded
from ...core.secrets import without_secrets
from . import adapters
from .compatibility import ModelInfo
from .hub import find_file

# A cache of the first release lacks these keys of a fingerprint.
LATER_KEYS = ("content", "options")
_WINDOW = 1 << 16
_WINDOWS_OF_CONTENT = 1 << 15  # All of up to 2 GiB, and that much of larger weights.
_NOT_THE_MODEL = {*HUB_KEYS, "dtype", "quantization_config", "device_map", "trust_remote_code", "use_safetensors"}
_NOT_THE_MODEL |= {"use_cache", "attn_implementation", "experts_implementation", "use_kernels", "low_cpu_mem_usage"}
_NOT_THE_CONFIG = {*_NOT_THE_MODEL, "_name_or_path", "architectures", "transformers_version"}
_NOT_THE_CONFIG |= {"pad_token_id", "bos_token_id", "eos_token_id"}


def teacher_fingerprint(name: str, kwargs: dict[str, Any]) -> dict[str, str]:
    """What decides the teacher's outputs. It downloads no weights but an adapter's."""
    quantization = kwargs.get("quantization_config")
    options = {key: value for key, value in without_secrets(kwargs).items() if key not in _NOT_THE_MODEL}
    fingerprint = {
        "name": name,
        "dtype": str(kwargs.get("dtype", "auto")),
        "quantization": json.dumps(quantization and quantization.to_diff_dict(), sort_keys=True, default=str),
        "options": json.dumps(options, sort_keys=True, default=str),
    }
    names = (adapters.CONFIG, *adapters.WEIGHTS) if find_file(name, adapters.CONFIG, kwargs) else ()
    adapter_files = [Path(path) for file in names if (path := find_file(name, file, kwargs))]
    if (adapter := adapters.find_adapter(name, kwargs)) is not None:
        base = teacher_fingerprint(adapter.base, adapter.base_kwargs)
        if "content" not in base:
            return fingerprint
        return fingerprint | {"content": _sampled(base["content"].encode(), adapter_files, _WINDOWS_OF_CONTENT)}
    config = find_file(name, "config.json", kwargs)
    if config is None:  # Out of reach, as on a machine that was only given the cache.
        return fingerprint
    is_local = Path(name).is_dir()
    opening = Path(config).read_bytes() + (b"" if is_local else Path(config).parent.name.encode())  # The hub's commit.
    files = list(map(Path, checkpoint_files(name, kwargs))) if is_local else []
    content = _sampled(opening, files + adapter_files, _WINDOWS_OF_CONTENT // max(1, len(files)))
    return fingerprint | {"weights": _sampled(opening, files, 256), "content": content}


def are_one_model(a: ModelInfo, a_kwargs: dict[str, Any], b: ModelInfo, b_kwargs: dict[str, Any]) -> bool:
    """Of two models that are given by name. Their dtypes may differ."""
    if _essentials(a.config.to_dict()) != _essentials(b.config.to_dict()):
        return False
    first, second = teacher_fingerprint(a.name, a_kwargs), teacher_fingerprint(b.name, b_kwargs)
    return "content" in first and all(first[key] == second.get(key) for key in ("content", "quantization", "options"))


def _sampled(opening: bytes, files: list[Path], windows: int) -> str:
    digest = xxhash.xxh3_128(opening)
    for path in files:
        with path.open("rb") as file:
            for offset in range(0, path.stat().st_size, max(_WINDOW, path.stat().st_size // windows)):
                file.seek(offset)
                digest.update(file.read(_WINDOW))
    return digest.hexdigest()


def loaded_fingerprint(model: nn.Module, frozen_only: bool = False) -> str | None:
    """From a few values of each parameter. None if they are not all at hand."""
    if is_sharded(model) or any(parameter.is_meta for parameter in model.parameters()):
        return None
    digest = xxhash.xxh3_128()
    for parameter in (p for p in model.parameters() if not (frozen_only and p.requires_grad)):
        values = parameter.data.flatten()
        digest.update(values[:: max(1, len(values) // 256)].float().cpu().numpy().tobytes())
    return digest.hexdigest()


def is_checkpoint(
    model: PreTrainedModel, name: str, kwargs: dict[str, Any], config: PreTrainedConfig, trust_quantized: bool
) -> bool:
    """Whether `model`, with its adapters off, is what `from_pretrained(name, **kwargs)` gives, whose `config` is known.

    Quantized weights cannot be compared, so the caller says whether they are known to be the same. If the model is
    sharded, all ranks must call this.
    """
    if _essentials(model.config.to_dict()) != _essentials(config.to_dict()) or find_file(name, adapters.CONFIG, kwargs):
        return False
    files = checkpoint_files(name, kwargs)
    if not all(file.endswith(".safetensors") for file in files):
        return False
    own = _base_parameters(model)
    unseen = set(own.values())
    dtype = kwargs.get("dtype", "auto")
    for path in files:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                parameter = own.get(key, own.get(f"{model.base_model_prefix}.{key}"))
                if parameter is None:
                    continue
                unseen.discard(parameter)
                if type(parameter).__module__.startswith("bitsandbytes"):
                    if not trust_quantized:
                        return False
                    continue
                stored = file.get_tensor(key)
                stored = stored if dtype == "auto" else stored.to(dtype)
                if parameter.is_meta or full_shape(parameter) != stored.shape:
                    return False
                if not torch.equal(full_tensor(parameter).cpu().float(), stored.float()):
                    return False
    # A layer that was taken out of the model shows in the checkpoint's keys.
    return not unseen and _layer_numbers(own) == _layer_numbers(_stored_keys(files))


def _base_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By the names that they had before PEFT wrapped their layers."""
    named = model.named_parameters(remove_duplicate=False)
    kept = ((name, p) for name, p in named if "lora_" not in name and "modules_to_save" not in name)
    return {name.replace(".base_layer", "").replace(".original_module", ""): p for name, p in kept}


def _stored_keys(files: list[str]) -> list[str]:
    return [key for path in files for key in safe_open(path, "pt").keys()]  # noqa: SIM118


def _layer_numbers(names: Iterable[str]) -> set[str]:
    return {part for name in names for part in name.split(".") if part.isdigit()}


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _NOT_THE_CONFIG}
    return {key: _essentials(value) if isinstance(value, dict) else value for key, value in kept.items()}
