from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, LlamaConfig

from gkd_plus import AlignmentCollator
from gkd_plus.cli.main import run
from gkd_plus.pruning.importance import measure
from gkd_plus.pruning.shapes import FAMILIES, parameters, shape_of, shapes_near
from gkd_plus.pruning.slicing import sliced
from tests import tiny
from tests.shipping.conftest import save_model

ROWS = AlignmentCollator(tiny.tokenizer()).rows(list(tiny.chats(6)))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", FAMILIES)
@torch.no_grad()
def test_parts_that_do_nothing_are_the_ones_that_go(tmp_path, kind, tied):
    """Each layer has other idle heads and neurons, so the pruned model is the teacher only if all are found."""
    options = {"tie_word_embeddings": tied, "num_attention_heads": 8, "num_key_value_heads": 4, "rms_norm_eps": 1e-12}
    teacher = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, kind, **options))
    idle = torch.randperm(64)[:32]
    teacher.model.embed_tokens.weight[:, idle] = 0
    for number, layer in enumerate(teacher.model.layers):
        attention, mlp = layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight
        heads = attention.view(64, 4, 2, 16)
        heads[:, torch.randperm(4)[:2]] = heads[:, range(4), torch.randint(2, (4,))] = 0
        mlp[:, torch.randperm(128)[:64]] = attention[idle] = mlp[idle] = 0
        if number == 1:
            attention.zero_(), mlp.zero_()
    shape = replace(shape_of(teacher.config), layers=3, hidden=32, groups=2, heads_a_group=1, mlp=64)
    sliced(measure(teacher, ROWS), shape).save_pretrained(tmp_path / "pruned")
    student, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "pruned", output_loading_info=True)
    assert not any(loading.values()) and student.num_parameters() == parameters(teacher.config, shape)
    assert student.config.gkd_plus_layer_map["layers"] == [0, 2, 3]
    ids = torch.tensor([ROWS[0].input_ids])
    assert_close(student(ids).logits, teacher(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("wanted", [40e6, 90e6, 130e6])
def test_every_shape_has_the_size_and_can_be_quantised(wanted):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(vocab_size=49152, num_hidden_layers=30, tie_word_embeddings=True, **sizes)
    shapes = shapes_near(config, int(wanted))
    assert shapes and all(x.hidden % 32 == x.mlp % 32 == x.hidden % x.heads == 0 for x in shapes)
    assert all(abs(parameters(config, each) / wanted - 1) <= 0.03 for each in shapes[::10])


def test_the_command_writes_a_plain_model_of_that_size(place):
    run(["shrink", "model", "small", "--parameters", "120K", "--data", "rows.jsonl"])
    assert AutoModelForCausalLM.from_pretrained("small").num_parameters() == pytest.approx(120_000, rel=0.03)
    assert not list(place.glob(".writing*"))


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("gpt2", "--parameters 10K --data rows.jsonl", "cannot prune a gpt2 model"),
        ("model", "--parameters 1B --data rows.jsonl", "Ask for fewer"),
        ("model", "--parameters 100 --data rows.jsonl", "The smallest has"),
        ("model", "--parameters half --data rows.jsonl", "such as 90M"),
        ("model", "--parameters 120K", "needs `--data`"),
        ("model", "--parameters 120K --layers 2 --data rows.jsonl", "either"),
    ],
)
def test_what_cannot_be_pruned_is_refused(zoo, place, model, flags, message):
    with pytest.raises(ValueError, match=message):
        run(["shrink", str(zoo / model) if model == "gpt2" else model, "small", *flags.split()])
    assert not (place / "small").exists()
