"""A tiny random model with the layers of a large one, on which a probe can run before any weights are loaded."""

from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from .loading.weights import random_model, skeleton

VOCAB = 320
MOST_WEIGHTS = 20_000_000
# Families have many names for each size.
_NAMES = {
    VOCAB: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input",
    32: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size out_hidden_size projection_dim lru_width
        attention_hidden_size output_dim word_embed_proj_dim projector_hidden_size""",
    24: """intermediate_size d_ff n_inner ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim moe_intermediate_size
        shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size dff
        intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size""",
    16: """head_dim d_kv kv_channels v_head_dim kv_lora_rank q_lora_rank global_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim mamba_head_dim mamba_d_head state_size mamba_d_state ssm_state_size
        chunk_size mamba_chunk_size hidden_size_per_layer_input index_head_dim""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    2: """num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads
        decoder_attention_heads attention_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads
        linear_num_value_heads linear_num_heads index_n_heads""",
    1: "n_group topk_group n_groups mamba_n_groups bos_token_id decoder_start_token_id",
    0: "pad_token_id",
}
_SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
_GUESSED = ("heads", "_id", "per_tok", "head_dim", "routed_experts")  # Where a config leaves them unset.


def narrow_sizes(config: PreTrainedConfig) -> dict[str, Any]:
    """The settings that make one config narrow. They leave the configs inside it, and its depth, as they are."""
    changes: dict[str, Any] = {}
    for name, value in vars(config).items():
        if name in _SIZES and (type(value) is int or (value is None and name.endswith(_GUESSED))):
            changes[name] = _SIZES[name]
        elif name == "rope_parameters" and "mrope_section" in (value or {}):
            changes[name] = value | {"mrope_section": [4, 2, 2]}
    if "qk_rope_head_dim" in changes:
        changes |= {name: size for name, size in {"head_dim": 8, "qk_head_dim": 16}.items() if name in vars(config)}
    return changes


def _narrowed(config: PreTrainedConfig) -> dict[str, Any]:
    inner = {name: _narrowed(each) for name, each in vars(config).items() if isinstance(each, PreTrainedConfig)}
    settings = config.to_dict() | narrow_sizes(config) | inner
    return {name: value for name, value in settings.items() if name not in ("quantization_config", "per_layer_config")}


def tiny_twin(config: PreTrainedConfig) -> PreTrainedModel | None:
    """None if the family has sizes under names that are not known here."""
    try:
        narrow = type(config).from_dict(_narrowed(config))
        if skeleton(narrow).num_parameters() > MOST_WEIGHTS:
            return None
        twin = random_model(narrow)
        with torch.no_grad():
            twin(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False)
    except Exception:
        return None
    return twin
