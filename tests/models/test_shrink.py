import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, GPT2Config, GPT2Model, LongformerConfig, LongformerModel, UMT5Config, UMT5Model

from gkd_plus import shrink_model
from gkd_plus.losses.features import layer_pairs
from gkd_plus.models.shrink import recorded_layers
from tests import architectures, tiny

STACKS = {
    "llama": ["model.layers"],
    "qwen2": ["model.layers"],
    "gpt2": ["transformer.h"],
    "bert": ["encoder.layer"],
    "t5": ["decoder.block", "encoder.block"],
    "bart": ["model.decoder.layers", "model.encoder.layers"],
}


def output(model):
    ids = torch.tensor([[5, 6, 7, 8]])
    return model(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))[0]


@pytest.mark.parametrize("kind", STACKS)
def test_student_has_the_chosen_layers_and_reloads(kind, tmp_path):
    teacher = tiny.model(kind, layers=4, auto=AutoModel if kind == "bert" else None)
    assert_close(output(shrink_model(teacher, 4)), output(teacher))
    choices = [[1, 3], [2]][: len(STACKS[kind])]
    student = shrink_model(teacher, *choices)
    for stack, chosen in zip(STACKS[kind], choices, strict=True):
        assert len(student.get_submodule(stack)) == len(chosen)
        for ours, index in zip(student.get_submodule(stack), chosen, strict=True):
            for name, weight in teacher.get_submodule(stack)[index].state_dict().items():
                assert_close(ours.state_dict()[name], weight)
    biases = [name for name in student.state_dict() if "relative_attention_bias" in name]
    assert len(biases) == 2 * (kind == "t5") and all(".block.0." in name for name in biases)
    for name in biases:
        assert_close(student.state_dict()[name], teacher.state_dict()[name])

    student.save_pretrained(tmp_path)
    loaded = type(student).from_pretrained(tmp_path)
    assert_close(output(loaded), output(student))
    assert layer_pairs(2, 4, recorded_layers(loaded.config, "layers")) == [(0, 1), (1, 3)]


def test_a_head_that_the_config_calls_tied_stays_apart(tmp_path):
    teacher = tiny.model("t5", layers=3)
    teacher.lm_head.weight = torch.nn.Parameter(torch.randn_like(teacher.lm_head.weight))
    shrink_model(teacher, 3).save_pretrained(tmp_path)
    assert_close(output(type(teacher).from_pretrained(tmp_path)), output(teacher))


@pytest.mark.parametrize("layers", [0, 3, [], [0, 2]])
def test_impossible_layers_are_refused(layers):
    with pytest.raises(ValueError, match="from 0 to 1"):
        shrink_model(tiny.model(), layers)


def test_settings_of_single_layers_follow_them_or_are_refused():
    shape = {"vocab_size": 20, "hidden_size": 24, "num_hidden_layers": 4}
    longformer = LongformerModel(LongformerConfig(**shape, intermediate_size=8, attention_window=[2, 4, 6, 8]))
    assert shrink_model(longformer, [1, 3]).config.attention_window == [4, 8]
    umt5 = UMT5Model(UMT5Config(vocab_size=20, d_model=16, d_kv=4, d_ff=8, num_layers=4))
    assert_close(shrink_model(umt5, [2, 3]).decoder.block[0].state_dict(), umt5.decoder.block[2].state_dict())
    with pytest.raises(ValueError, match="gpt2 model a layer depends on its place"):
        shrink_model(GPT2Model(GPT2Config(**shape, scale_attn_by_inverse_layer_idx=True)), [0, 3])


@pytest.mark.slow
def test_every_architecture_is_shrunk_or_refused():
    verdicts = {}
    for name in architectures.EVERY:
        try:
            teacher = architectures.build(name)
        except Exception:
            continue
        try:
            student = shrink_model(teacher, 2)
            verdicts[name] = bool(student(**architectures.text_inputs(student.config)).logits.isfinite().all())
        except Exception as error:
            is_refused = isinstance(error, ValueError) and teacher.config.model_type in str(error)
            verdicts[name] = "refused" if is_refused else f"{type(error).__name__}: {error}"[:200]
    print({name: verdict for name, verdict in verdicts.items() if verdict is not True})
    assert not {name: x for name, x in verdicts.items() if x is not True and not str(x).startswith("refused")}
    assert list(verdicts.values()).count(True) > 0.8 * len(verdicts)
