import pytest
import torch
from peft import get_peft_model
from torch.testing import assert_close

from gkd_plus.models.head import check_head
from tests import tiny

ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "qwen2": {"tie_word_embeddings": True},
    "phi": {},  # A bias.
    "gemma2": {"final_logit_softcapping": 30.0, "attn_logit_softcapping": None},
    "cohere": {"logit_scale": 0.0625},
    "granite": {"logits_scaling": 8.0},
    "mixtral": {},
    "bloom": {},
    "mamba": {},
    "t5": {},  # Rescales the hidden states.
    "bart": {},  # Adds `final_logits_bias`.
}


def read_logits(model):
    ids = torch.randint(5, 300, (2, 6))
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    mask, reader = torch.rand(2, 6) < 0.6, check_head(model, ids.device, "student")

    def logits(projection):
        if projection.weight is None:
            return projection.hidden
        return projection.squash(torch.nn.functional.linear(projection.hidden, projection.weight, projection.bias))

    assert_close(reader(model, inputs, lambda states: states[mask], logits), model(**inputs).logits[mask])
    return reader


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_extracted_head_gives_the_models_logits(kind):
    model = tiny.model(kind, **ARCHITECTURES[kind])
    for bias in (getattr(model, "final_logits_bias", None), model.get_output_embeddings().bias):
        if bias is not None:
            bias.data.normal_()
    assert read_logits(model).squash is not None


@pytest.mark.parametrize("kind", ["llama", "gemma2", "granite"])
def test_head_is_extracted_in_bf16(kind):
    squashes = [
        check_head(tiny.model(kind, **ARCHITECTURES[kind]).to(dtype), "cpu", "x").squash
        for dtype in (torch.float32, torch.bfloat16)
    ]
    assert squashes[0] == squashes[1]


@pytest.mark.parametrize("change", [lambda x: x * 1.001, lambda x: x.clamp(max=50), lambda x: x[..., :300]])
def test_unknown_head_falls_back_to_the_models_logits(change, caplog):
    model = tiny.model()
    forward = model.forward

    def changed(**inputs):
        outputs = forward(**inputs)
        outputs.logits = change(outputs.logits)
        return outputs

    model.forward = changed
    assert read_logits(model).squash is None and "its own logits" in caplog.text


def test_lora_on_the_head_falls_back_even_while_it_is_still_zero():
    assert (
        read_logits(get_peft_model(tiny.model(), tiny.lora(target_modules=["lm_head"], init_lora_weights=True))).squash
        is None
    )
