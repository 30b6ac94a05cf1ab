import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from gkd_plus import AlignmentCollator
from gkd_plus.cli.main import run
from gkd_plus.quantization.grids import GRIDS, HF_TYPES, grid_of
from tests import reference, tiny

BATCH = AlignmentCollator(tiny.tokenizer())(list(tiny.chats(4)))
INPUTS = {name: BATCH[name] for name in ("input_ids", "attention_mask")}


def rounded(model, grid):
    model = copy.deepcopy(model)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = grid_of(grid)(layer.weight.data)
    return model


def loss_of(student, teacher):
    return reference.loss(student(**INPUTS).logits[:, :-1], teacher(**INPUTS).logits[:, :-1], BATCH["labels"][:, 1:])


def build(place, teacher="model", trainer=None, **options):
    return tiny.gkd(place, place / "out", "model", teacher, tiny.chats(4), trainer, **options)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("kind", [None, "base", "live"])
def test_the_gradient_is_that_of_the_rounded_model_from_its_unrounded_self(place, grid, kind, caplog):
    trainer = build(place, None if kind else "model", quantization_aware=grid, teacher_model_kind=kind)
    plain = AutoModelForCausalLM.from_pretrained("model")
    loss = loss_of(served := rounded(plain, grid), plain)
    loss.backward()
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-3, abs=1e-7)
    wanted = {name: weight - 0.5 * served.get_parameter(name).grad for name, weight in plain.named_parameters()}
    assert_close(tiny.weights(trainer.model), wanted)
    assert "can learn nothing" not in caplog.text


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"]])
@pytest.mark.parametrize("grid", HF_TYPES)
def test_with_lora_the_trained_the_sampling_and_the_exported_model_are_one(place, grid, targets):
    lora = {"peft_config": tiny.lora(target_modules=targets)}
    trainer = build(place, None, lora, quantization_aware=grid, teacher_model_kind="base", lmbda=0.5, max_steps=2)
    before = tiny.weights(trainer.model)
    assert all(not torch.equal(weight, before[name]) for name, weight in tiny.trained(trainer).items())
    trainer.save_model()
    run(["export", "out", "--format=hf", f"--quantize={grid}", "--output=served"])
    served = AutoModelForCausalLM.from_pretrained("served")(**INPUTS).logits
    for model in (trainer.model.eval(), trainer.distillation_parts.loaded.writer.snapshot()):
        assert_close(model(**INPUTS).logits, served, rtol=1e-4, atol=1e-4)


def test_training_wins_back_much_of_what_rounding_loses(place):
    options = {"optim": "adamw_torch", "learning_rate": 3e-4, "max_steps": 40, "lr_scheduler_type": "linear"}
    trainer = build(place, quantization_aware="q4_0", **options)
    trainer.train(), trainer.save_model()
    teacher, student = map(AutoModelForCausalLM.from_pretrained, ("model", "out"))
    assert loss_of(rounded(student, "q4_0"), teacher) < 0.5 * loss_of(rounded(teacher, "q4_0"), teacher)


def test_what_cannot_be_rounded_is_refused(zoo, place):
    for student, message in (("student", "multiples of 32"), ("gpt2", "gpt2 model has weights in a Conv1D")):
        with pytest.raises(ValueError, match=message):
            tiny.gkd(zoo, place / "out", student, quantization_aware="q4_0")
    with pytest.raises(ValueError, match="DoRA"):
        build(place, trainer={"peft_config": tiny.lora(use_dora=True)}, quantization_aware="int4")
