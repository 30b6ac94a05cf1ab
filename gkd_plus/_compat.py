"""Every use of a private or experimental part of TRL, transformers, PEFT or bitsandbytes."""

import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import patch_environment
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations import deepspeed
from trl.import_utils import TRLExperimentalWarning
from trl.trainer.utils import create_model_from_path, disable_dropout_in_model

with warnings.catch_warnings():
    warnings.simplefilter("ignore", TRLExperimentalWarning)
    from trl.experimental.gkd import GKDConfig as TrlGKDConfig
    from trl.experimental.gkd import GKDTrainer as TrlGKDTrainer

__all__ = ["TrlGKDConfig", "TrlGKDTrainer", "create_model_from_path", "disable_dropout_in_model"]

HUB_KEYS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@contextmanager
def shadowed(owner: object, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one object for the length of a block."""
    state, absent = vars(owner), object()
    before, state[name] = state.get(name, absent), value
    try:
        yield
    finally:
        if before is absent:
            del state[name]
        else:
            state[name] = before


def empty_copy(module: nn.Module, keep_hooks: bool) -> nn.Module:
    """A module like this one, in eval mode and outside FSDP, whose parameters and submodules are yet to be set."""
    copy: nn.Module = object.__new__(next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule)))
    bound_to_the_original = ("forward", "generate", "_compiled_call_impl", "_is_fsdp_managed_module")
    state = vars(copy)
    for name, value in vars(module).items():
        if isinstance(value, dict) and name.startswith("_") and "_hooks" in name and not keep_hooks:
            state[name] = OrderedDict()
        elif name not in bound_to_the_original:
            state[name] = value.copy() if type(value) in (list, dict, set) else value
    state.update(training=False, _parameters=dict.fromkeys(module._parameters), _modules=dict.fromkeys(module._modules))
    return copy


def submodules(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, this lists a module under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def adapter_layers(model: nn.Module) -> list[nn.Module]:
    """The layers that PEFT has wrapped, to adapt them or to train a copy."""
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)]


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """PEFT's `disable_adapter` also flips `requires_grad`, which FSDP and DDP have recorded. This does not."""
    with ExitStack() as stack:
        for layer in adapter_layers(model):
            stack.enter_context(shadowed(layer, "_disable_adapters", True))
        yield


def keep_quantized_layout(model: nn.Module) -> None:
    """On some CPUs bitsandbytes repacks 4-bit weights in place at their first inference, and then cannot train them."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


@contextmanager
def outside_student_sharding() -> Iterator[None]:
    """Load a model without the ZeRO-3 or FSDP loading that transformers has switched on for the student."""
    reference = deepspeed._hf_deepspeed_config_weak_ref
    config = reference() if reference else None
    deepspeed.unset_hf_deepspeed_config()
    try:
        with patch_environment(fsdp_cpu_ram_efficient_loading="false"):
            yield
    finally:
        if config is not None:
            deepspeed.set_hf_deepspeed_config(config)


@contextmanager
def saving_on_any_rank(model: nn.Module) -> Iterator[None]:
    """`save_pretrained` writes on rank 0 alone, even where `save_on_each_node` has told another rank to."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                stack.enter_context(shadowed(module, "should_save_on_this_rank", bool))
        yield


def checkpoint_files(name: str, kwargs: dict[str, Any]) -> list[str]:
    """The weight files that `from_pretrained(name, **kwargs)` would read, downloaded if need be."""
    files, _ = modeling_utils._get_resolved_checkpoint_files(
        pretrained_model_name_or_path=name,
        variant=kwargs.get("variant"),
        gguf_file=None,
        use_safetensors=kwargs.get("use_safetensors"),
        download_kwargs={key: kwargs[key] for key in HUB_KEYS if kwargs.get(key) is not None},
        user_agent=None,
        is_remote_code=False,
    )
    return files


def load_weights_into_shards(model: Any, name: str, kwargs: dict[str, Any], device: torch.device) -> None:
    """Fill a sharded model on the meta device. transformers reads only this rank's slice of each DTensor.

    `from_pretrained(distributed_config=...)` does the same, but always onto the GPU, which defeats offloading.
    """
    config = modeling_utils.LoadStateDictConfig(
        pretrained_model_name_or_path=name,
        device_map={"": device},
        dtype=model.config.dtype,
        dtype_plan=model._get_dtype_plan(model.config.dtype),  # Layers that stay in fp32, such as an fp16 T5's `wo`.
        weight_mapping=get_model_conversion_mapping(model, kwargs.get("key_mapping"), None),
    )
    info, _ = model._load_pretrained_model(model, None, checkpoint_files(name, kwargs), config)
    model._finalize_model_loading(model, config, info)
