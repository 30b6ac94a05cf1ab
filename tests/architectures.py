"""A tiny model of any architecture that transformers has, made by shrinking its default config."""

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

from tests.tiny import VOCAB

KINDS = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
EVERY = [f"{auto}/{kind}" for auto, kinds in KINDS.items() for kind in kinds]
_SIZES = {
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
    4: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads
        num_hidden_layers num_layers n_layer n_layers""",
    2: """num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads
        decoder_attention_heads attention_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads
        linear_num_value_heads linear_num_heads index_n_heads depth encoder_layers decoder_layers num_decoder_layers""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_GUESSED = ("heads", "_id", "per_tok", "head_dim", "routed_experts")  # Where a default config leaves them unset.
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
# What some architectures need beyond that.
_OWN = {
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4_text": {"per_layer_config": None},
    "gemma4_unified_text": {"per_layer_config": None},
    "glm4v_text": _SECTIONS,
    "glm_ocr_text": _SECTIONS,
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "qwen2_5_vl_text": _SECTIONS,
    "qwen2_vl_text": _SECTIONS,
    "reformer": {"is_decoder": True},
}
_MOST_WEIGHTS = 20_000_000


def shrunk(config):
    """The settings that make `config` tiny. A list with an entry for each layer is cut to the new number of them."""
    depth, changes = getattr(config, "num_hidden_layers", None), {}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            changes[name] = value.to_dict() | shrunk(value)
        elif name in SIZES and (type(value) is int or (value is None and name.endswith(_GUESSED))):
            changes[name] = SIZES[name]
        elif isinstance(value, list | tuple) and len(value) == depth and depth > 4:
            changes[name] = [*value[:3], value[-1]]
        elif name == "rope_parameters" and "mrope_section" in (value or {}):
            changes[name] = value | {"mrope_section": [4, 2, 2]}
    if "qk_rope_head_dim" in changes:
        changes |= {name: size for name, size in {"head_dim": 8, "qk_head_dim": 16}.items() if name in vars(config)}
    return changes | _OWN.get(config.model_type, {})


def auto_class(name):
    return getattr(transformers, name.partition("/")[0])


def text_inputs(config):
    ids = torch.tensor([[5, 6, 7, 8, 9, 10, 11]])
    return {"input_ids": ids, "use_cache": False} | ({"decoder_input_ids": ids} if config.is_encoder_decoder else {})


def build(name):
    """Raises if the architecture needs more than that to be small, or to run on text alone."""
    kind = name.partition("/")[2]
    config = AutoConfig.for_model(kind, **shrunk(AutoConfig.for_model(kind)))
    assert config.is_encoder_decoder or "Seq2Seq" not in name, "It takes sound."
    with torch.device("meta"):
        assert auto_class(name).from_config(config).num_parameters() < _MOST_WEIGHTS, "It is still large."
    torch.manual_seed(0)
    model = auto_class(name).from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():  # Norms and biases start alike, which would hide a mix-up.
            if weight.is_floating_point():
                weight.add_(0.05 * torch.randn_like(weight))
        assert model(**text_inputs(config)).logits.isfinite().all()
    return model
