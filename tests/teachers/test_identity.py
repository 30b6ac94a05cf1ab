"""A model is what it is, however it is named."""

import json

import pytest
import torch
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from gkd_plus.cli.main import run
from tests import reference, tiny
from tests.tiny import chats, gkd


def loss(trainer):
    return trainer.compute_loss(trainer.model, trainer.data_collator(list(chats(4)))).item()


def merge_an_adapter(model):
    return get_peft_model(model, tiny.lora()).merge_and_unload()


def drop_a_layer(model):
    del model.model.layers[1]
    return model


def change_one_weight(model):
    model.lm_head.weight.data[7, 3] += 2
    return model


def change_the_config(model):
    model.config.rms_norm_eps = model.model.norm.variance_epsilon = 3.0
    return model


@pytest.mark.parametrize("change", [merge_an_adapter, drop_a_layer, change_one_weight, change_the_config, None])
def test_a_changed_student_is_not_its_own_teacher(zoo, tmp_path, change):
    student = AutoModelForCausalLM.from_pretrained(zoo / "student")
    student = get_peft_model(change(student) if change else student, tiny.lora(init_lora_weights=True))
    trainer = gkd(zoo, tmp_path, student, "student")
    teacher = AutoModelForCausalLM.from_pretrained(zoo / "student")
    expected = reference.causal_loss(student, teacher, trainer.data_collator(list(chats(4)))).item()
    assert loss(trainer) == pytest.approx(expected, rel=1e-2, abs=1e-7) and (expected > 1e-5) == bool(change)
    assert bool(list(trainer.teacher_model.parameters())) == bool(change)  # Only a true base is not loaded twice.


@pytest.mark.parametrize("side", ["model_init_kwargs", "teacher_model_init_kwargs"])
def test_options_that_change_a_model_count(zoo, tmp_path, side):
    lora = {"peft_config": tiny.lora(init_lora_weights=True)}
    assert loss(gkd(zoo, tmp_path, teacher="student", trainer=lora, **{side: {"num_hidden_layers": 1}})) > 0.01


def save_adapter(zoo, folder, seed=0, added=0, tokenizer=True, **options):
    words, base = tiny.tokenizer(), AutoModelForCausalLM.from_pretrained(zoo / "tied_teacher")
    torch.manual_seed(seed)
    if added:
        words.add_tokens([f"<new{i}>" for i in range(added)])
        base.resize_token_embeddings(len(words))
    model = get_peft_model(base, tiny.lora(**options)).eval()
    for part in (model, words) if tokenizer else (model,):
        part.save_pretrained(folder)
    return model, words


@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [320, 321, 322]}]
)
def test_an_adapter_with_added_tokens_loads_as_student_and_as_teacher(zoo, tmp_path, options):
    model, words = save_adapter(zoo, tmp_path / "adapter", added=3, **options)
    trainer = gkd(zoo, tmp_path, str(tmp_path / "adapter"), str(tmp_path / "adapter"))
    ids = torch.tensor([words.encode("a <new0> cat <new2>")])
    for loaded in (trainer.model.eval(), trainer.teacher_model):
        torch.testing.assert_close(loaded(ids).logits, model(ids).logits)
    assert loss(trainer) < 1e-6
    assert loss(gkd(zoo, tmp_path, teacher=str(tmp_path / "adapter"))) == pytest.approx(
        loss(gkd(zoo, tmp_path, teacher=model))
    )


def test_an_adapter_without_a_tokenizer_is_checked_with_its_bases(zoo, tmp_path):
    save_adapter(zoo, tmp_path / "adapter", tokenizer=False)
    other = {"processing_class": tiny.tokenizer(tiny.WORDS[::-1] + ["zzz"] * 9)}
    with pytest.raises(ValueError, match="different tokenizers"):
        gkd(zoo, tmp_path, teacher=str(tmp_path / "adapter"), trainer=other)


def test_a_cache_knows_its_adapter_and_options(zoo, tmp_path, caplog):
    chats(8).to_json(tmp_path / "rows.jsonl")
    recipe = tiny.SGD | {
        "model_name_or_path": zoo / "student",
        "teacher_model_name_or_path": tmp_path / "adapter",
        "lmbda": 0,
    }
    recipe |= {
        "teacher_cache_dir": tmp_path / "cache",
        "dataset_name": tmp_path / "rows.jsonl",
        "output_dir": tmp_path / "out",
    }
    flags = [f"--{key}={value}" for key, value in recipe.items()]
    save_adapter(zoo, tmp_path / "adapter")
    run(["cache", *flags]), run(["gkd", *flags])
    with pytest.raises(ValueError, match="stale.*num_hidden_layers"):
        run(["gkd", *flags, '--teacher_model_init_kwargs={"num_hidden_layers": 1}'])
    save_adapter(zoo, tmp_path / "adapter", seed=1)
    for command in ("gkd", "cache"):
        with pytest.raises(ValueError, match="stale.*content"):
            run([command, *flags])

    manifest = json.loads((tmp_path / "cache/manifest.json").read_text())  # As the first release wrote it.
    manifest["teacher"] = {key: manifest["teacher"][key] for key in ("dtype", "quantization", "name")}
    (tmp_path / "cache/manifest.json").write_text(json.dumps(manifest))
    run(["gkd", *flags])
    assert "knows its adapter only by name" in caplog.text


def multimodal(kind):
    text = {
        key: value for key, value in tiny.config().to_dict().items() if key not in ("model_type", "rope_parameters")
    }
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if kind == "mistral3":
        vision |= {
            "model_type": "pixtral",
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "head_dim": 8,
            "image_size": 28,
        }
        text["model_type"] = "mistral"
    else:
        vision |= {
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 16,
            "deepstack_visual_indexes": [],
            "fullatt_block_indexes": [],
        }
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, text_config=text, vision_config=vision))


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", "mistral3"])
def test_a_multimodal_checkpoint_teaches_text(zoo, tmp_path, kind):
    teacher = multimodal(kind).eval()
    for part in (teacher, tiny.tokenizer()):
        part.save_pretrained(tmp_path / kind)
    named, loaded = (
        gkd(zoo, tmp_path, teacher=each, seq_kd=True, temperature=0.0) for each in (str(tmp_path / kind), teacher)
    )
    expected = reference.causal_loss(named.model, teacher, named.data_collator(list(chats(4))))
    assert [loss(named), loss(loaded)] == pytest.approx([expected.item()] * 2, rel=1e-5)
    assert named.train().training_loss == loaded.train().training_loss
