import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel

from gkd_plus import shrink_model
from gkd_plus.losses.features import layer_pairs
from gkd_plus.models.shrink import recorded_layers
from tests import tiny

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
