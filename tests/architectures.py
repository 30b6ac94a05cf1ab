"""A tiny model of any architecture that transformers has, made by shrinking its default config."""

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

from gkd_plus.models.twin import MOST_WEIGHTS, VOCAB, narrow_sizes

KINDS = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
EVERY = [f"{auto}/{kind}" for auto, kinds in KINDS.items() for kind in kinds]
CAUSAL = list(KINDS["AutoModelForCausalLM"])
# They change a model only on long rows.
THRESHOLDS = "sliding_window attention_chunk_size attention_window_size window_size floor_scale index_topk".split()
THRESHOLDS += ["index_block_size"]
_SIZES = {
    6: " ".join(THRESHOLDS),
    16: "index_n_heads",  # With few, many tokens tie for a place among the top ones.
    4: "num_hidden_layers num_layers n_layer n_layers",
    2: "depth encoder_layers decoder_layers num_decoder_layers",
    1: "first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_MIXED, _WINDOWED = ([kind, "full_attention"] * 2 for kind in ("linear_attention", "sliding_attention"))
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_INKLING = {"unpadded_vocab_size": VOCAB, "eos_token_id": 2}
_GEMMA4 = {"layer_types": _WINDOWED, "num_kv_shared_layers": 2}
_GEMMA4["per_layer_config"] = {layer: {"head_dim": 32} for layer in (1, 3)}
# What some architectures need beyond that.
_OWN = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "gemma4_text": _GEMMA4,
    "granitemoehybrid": {"layer_types": _MIXED},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "bailing_hybrid": {"layer_types": _MIXED, "num_expert_group": 1, "num_experts_per_token": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "hybrid_layer_ids": [1, 3],
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
    },
    "zaya": {"num_experts_per_tok": 1},
    "inkling2_text": _INKLING,
    "inkling2_loop_text": _INKLING,
    "big_bird": {"attention_type": "original_full"},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "minimax_m3_vl_text": {"layer_types": ["minimax_m3_sparse"] * 4, "index_n_heads": 2, "index_topk_blocks": 2},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4_unified_text": _GEMMA4,
    "glm4v_text": _SECTIONS,
    "glm_ocr_text": _SECTIONS,
    "kimi_linear": {"num_experts_per_token": 2, "layer_types": _MIXED},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "qwen2_5_vl_text": _SECTIONS,
    "qwen2_vl_text": _SECTIONS,
    "reformer": {"is_decoder": True},
}


def shrunk(config):
    """The settings that make `config` tiny. A list with an entry for each layer is cut to the new number of them."""
    depth, changes = getattr(config, "num_hidden_layers", None), narrow_sizes(config)
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            changes[name] = value.to_dict() | shrunk(value)
        elif name in SIZES and type(value) is int:
            changes[name] = SIZES[name]
        elif isinstance(value, list | tuple) and len(value) == depth and depth > 4:
            changes[name] = [*value[:3], value[-1]]
    return changes | _OWN.get(config.model_type, {})


def auto_class(name):
    return getattr(transformers, name.partition("/")[0])


def text_inputs(config):
    ids = torch.tensor([[5, 6, 7, 8, 9, 10, 11]])
    return {"input_ids": ids, "use_cache": False} | ({"decoder_input_ids": ids} if config.is_encoder_decoder else {})


def config(kind, **settings):
    return AutoConfig.for_model(kind, **shrunk(AutoConfig.for_model(kind)) | settings)


def build(name, seed=0, **settings):
    """Raises if the architecture needs more than that to be small, or to run on text alone."""
    tiny = config(name.partition("/")[2], **settings)
    assert tiny.is_encoder_decoder or "Seq2Seq" not in name, "It takes sound."
    with torch.device("meta"):
        assert auto_class(name).from_config(tiny).num_parameters() < MOST_WEIGHTS, "It is still large."
    torch.manual_seed(seed)
    model = auto_class(name).from_config(tiny, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():  # Norms and biases start alike, which would hide a mix-up.
            if weight.is_floating_point():
                weight.add_(0.05 * torch.randn_like(weight))
        assert model(**text_inputs(tiny)).logits.isfinite().all()
    return model
