"""Every use of a private or experimental part of another library.

The exceptions are `_onednn.py`, and that our trainers override and call the protected hooks of their base classes.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from inspect import signature
from types import MethodType
from typing import Any, cast

import trl
from accelerate import Accelerator
from accelerate.utils import patch_environment
from datasets import Dataset
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.varlen import varlen_attn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
    Trainer,
    TrainingArguments,
    cache_utils,
    modeling_utils,
)
from transformers.integrations import deepspeed
from trl.import_utils import TRLExperimentalWarning
from trl.trainer.utils import create_model_from_path

with warnings.catch_warnings():
    warnings.simplefilter("ignore", TRLExperimentalWarning)
    from trl.experimental.gkd import GKDConfig as TrlGKDConfig
    from trl.experimental.gkd import GKDTrainer as TrlGKDTrainer

__all__ = ["TorchDispatchMode", "TrlGKDConfig", "TrlGKDTrainer", "create_model_from_path", "tree_leaves", "tree_map"]

HUB_KEYS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class BareDistillationTrainer(trl.DistillationTrainer):
    """TRL's, without its own way of loading and sampling batches."""

    get_train_dataloader, _get_train_sampler = Trainer.get_train_dataloader, Trainer._get_train_sampler
    get_eval_dataloader, _get_eval_sampler = Trainer.get_eval_dataloader, Trainer._get_eval_sampler
    _prepare_inputs, training_step = Trainer._prepare_inputs, Trainer.training_step


@contextmanager
def shadowed(owner: object, name: str, value: object) -> Iterator[None]:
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


@contextmanager
def around_trl_init(model: PreTrainedModel, args: TrainingArguments) -> Iterator[None]:
    """Undo two things that serve only TRL's own loss: its refusal of LoRA on the head, and its patched `forward`."""
    core = model.get_base_model() if isinstance(model, PeftModel) else model
    real_head, forward = core.get_output_embeddings, vars(core).get("forward")

    def bare_head() -> nn.Module:
        return getattr(real_head(), "base_layer", real_head())

    # The model is already loaded with these, and TRL would warn that they are ignored.
    with shadowed(core, "get_output_embeddings", bare_head), shadowed(args, "model_init_kwargs", None):
        yield
    vars(core).pop("forward", None)
    if forward is not None:
        core.forward = forward


def packed_by_trl(dataset: Dataset, args: trl.SFTConfig, packing: bool, split: str) -> Dataset:
    """What `trl.SFTTrainer` does with ids and labels, without the trainer and its model."""
    return trl.SFTTrainer._prepare_dataset(None, dataset, None, args, packing, None, split)


def without_weights(engine: Any, prefix: str) -> None:
    """TRL's `VLLMGeneration` would send every parameter, and vLLM refuses one that its model lacks."""
    named = engine._iter_named_params
    engine._iter_named_params = lambda: ((name, weight) for name, weight in named() if prefix not in name)


def vllm_server_models(client: Any) -> list[dict[str, Any]]:
    """From TRL's `VLLMClient`, with its own address and key."""
    return client._get(f"{client.base_url}/v1/models")["data"]


def json_options(config: type[TrainingArguments]) -> list[str]:
    """The options that `config` parses when they are given as JSON text. A subclass lists its own beside them."""
    return list(getattr(config, "_VALID_DICT_FIELDS", ()))


def use_one_gpu(args: TrainingArguments) -> None:
    """As if the process saw only its first GPU."""
    args._n_gpu = min(args.n_gpu, 1)


@contextmanager
def deepspeed_update_held_back(accelerator: Accelerator) -> Iterator[None]:
    """DeepSpeed updates the weights inside a step's last backward pass. This makes it wait for the end of the block."""
    if getattr(accelerator, "deepspeed_engine_wrapped", None) is None:
        yield
        return
    engine = accelerator.deepspeed_engine_wrapped.engine
    update, held = engine.step, []
    with shadowed(engine, "step", lambda *args, **kwargs: held.append(partial(update, *args, **kwargs))):
        yield
    for call in held:
        call()


def attention_name(config: PreTrainedConfig) -> str:
    return config._attn_implementation or ""


@contextmanager
def attention_replaced(config: PreTrainedConfig, name: str) -> Iterator[None]:
    """In the layers for text."""
    with ExitStack() as stack:
        for each in (config, config.get_text_config(decoder=True)):
            stack.enter_context(shadowed(each, "_attn_implementation_internal", name))
        yield


def set_text_attention(config: PreTrainedConfig, name: str) -> None:
    """A vision tower keeps its own. `set_attn_implementation` would do nothing for a name that equals the last."""
    for each in (config, config.get_text_config(decoder=True)):
        each._attn_implementation_internal = name


def can_change_attention(model: PreTrainedModel) -> bool:
    """Whether its layers look their attention up by name."""
    return model._can_set_attn_implementation()


def viewed_tensor(view: Tensor) -> Tensor:
    return view if view._base is None else view._base


def has_sdpa(model: PreTrainedModel) -> bool:
    return model._supports_sdpa


# torch 2.11 has no such flag, and needs none.
_GROUPED_HEADS: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}
varlen_attention: Callable[..., Any] = partial(varlen_attn, **_GROUPED_HEADS)


# The caches of sparse attention. transformers 5.25 has others, with which it decodes without fixed shapes.
DynamicSparseLayer: Any = getattr(cache_utils, "DynamicCompressedLayer", None)
StaticSparseLayer: Any = getattr(cache_utils, "StaticCompressedLayer", cache_utils.StaticLayer)


def forward_replaced(layer: nn.Module, forward: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """With a device map or offloading, accelerate wraps the real `forward` in one that fetches the weights."""
    return shadowed(layer, "_old_forward" if hasattr(layer, "_hf_hook") else "forward", forward)


def has_hooks(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(hooks)


def has_own_forward(module: nn.Module) -> bool:
    """Whether somebody has replaced this one module's `forward`, as accelerate does to fetch offloaded weights."""
    return "forward" in vars(module)


def never_export(model: nn.Module, names: set[str]) -> None:
    """Even a direct `save_pretrained` then leaves these parameters out."""
    if "_keys_to_ignore_on_save" in vars(model):
        vars(model)["_keys_to_ignore_on_save"] |= names


def keep_columns(trainer: Any, names: list[str]) -> None:
    """`remove_unused_columns` then leaves these too."""
    trainer._set_signature_columns_if_needed()
    trainer._signature_columns += names


def new_model_like(model: PreTrainedModel, config: PreTrainedConfig) -> PreTrainedModel:
    return type(model)._from_config(config, dtype=model.dtype)


def empty_copy(module: nn.Module, keep_hooks: bool) -> nn.Module:
    """A module like this one, in eval mode and outside FSDP, whose parameters and submodules are yet to be set."""
    plain = next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))
    copy = cast(nn.Module, object.__new__(plain))
    bound_to_the_original: tuple[str, ...] = ("forward", "generate", "_compiled_call_impl", "_is_fsdp_managed_module")
    bound_to_the_original += (STATE_KEY, REGISTRY_KEY)  # FSDP would not shard the copy.
    state = vars(copy)
    for name, value in vars(module).items():
        if isinstance(value, dict) and name.startswith("_") and "_hooks" in name and not keep_hooks:
            state[name] = OrderedDict()
        elif name not in bound_to_the_original:
            state[name] = value.copy() if type(value) in (list, dict, OrderedDict, set) else value
    state.update(training=False, _parameters=dict.fromkeys(module._parameters), _modules=dict.fromkeys(module._modules))
    return copy


def keep_fused_forward(module: nn.Module, copy: nn.Module) -> None:
    """Liger, and the Hub's kernels, bind a `forward` to each layer that they fuse. accelerate binds one to a model."""
    forward = vars(module).get("forward")
    if isinstance(forward, MethodType) and forward.__self__ is module and not hasattr(module, "generate"):
        vars(copy)["forward"] = MethodType(forward.__func__, copy)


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


@contextmanager
def weights_taken_as_they_load(take: Callable[[nn.Parameter], nn.Parameter]) -> Iterator[None]:
    """`from_pretrained` hands each weight to `take` once it is renamed, converted and cast, and keeps what it returns.

    Its threads would read far ahead of that, so they are turned off.
    """

    def hook(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter:
        if weight.is_meta or not getattr(weight, "_is_hf_initialized", False):  # It is not from the checkpoint.
            return weight
        kept = take(weight)
        vars(kept)["_is_hf_initialized"] = True
        return kept

    registered = register_module_parameter_registration_hook(hook)  # type: ignore[arg-type]
    with registered, patch_environment(hf_deactivate_async_load="true"):
        yield
