import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from gkd_plus.losses.divergences import DIVERGENCES
from tests import reference, tiny, watch

WEIGHTS = {"teacher": 3, "tied": 1}  # Their heads differ in width.


def entries(zoo):
    return [{"model": str(zoo / name), "weight": weight} for name, weight in WEIGHTS.items()]


@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_the_update_is_that_for_the_mean_of_the_probabilities(zoo, tmp_path, monkeypatch, divergence):
    monkeypatch.setattr("gkd_plus.losses.single_pass._CPU_BLOCK_BYTES", 7 * tiny.VOCAB * 24)
    options = {"divergence": divergence, "distill_temperature": 1.5}
    trainer = tiny.gkd(zoo, tmp_path, teacher=None, data=tiny.chats(4), teachers=entries(zoo), **options)
    student, values = AutoModelForCausalLM.from_pretrained(zoo / "student"), []
    teachers = {AutoModelForCausalLM.from_pretrained(zoo / name): weight / 4 for name, weight in WEIGHTS.items()}
    for row in trainer.train_dataset:
        ids, places = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:]) != -100
        mean = sum(weight * model(ids).logits[0, :-1, : tiny.VOCAB].softmax(-1) for model, weight in teachers.items())
        values.append(reference.divergences(student(ids).logits[0, :-1], mean.detach().log(), **options)[places])
    torch.cat(values).mean().backward()
    expected = {name: weight - 0.5 * weight.grad for name, weight in student.named_parameters()}
    assert_close(tiny.trained(trainer), expected, rtol=1e-4, atol=2e-5)


def test_no_more_than_a_block_of_logits_exists(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("gkd_plus.losses.single_pass._CPU_BLOCK_BYTES", 40 * tiny.VOCAB * 24)
    trainer = tiny.gkd(zoo, tmp_path, teacher=None, teachers=entries(zoo))
    step, rows = trainer.distillation_step, trainer.row_reader()(list(trainer.train_dataset)) * 4
    step.loss(trainer.model, rows[:1])  # The first call checks the heads.
    with watch.Logits(tiny.VOCAB) as logits:
        step.loss(trainer.model, rows).backward()
    assert 0 < logits.most_tokens <= 40 < sum(len(row.supervised) for row in rows) / 4


def test_the_hidden_loss_is_shared_by_weight_and_a_mean_can_be_routed_to(zoo, tmp_path):
    rows, models = [row | {"teacher_id": "both"} for row in tiny.chats(3)], [tiny.model(seed=seed) for seed in (1, 2)]

    def hidden(teachers):
        trainer = tiny.gkd(
            zoo, tmp_path, teacher=None, data=rows, teachers=teachers, hidden_weight=1.0, distill_weight=0.0
        )
        return trainer.evaluate(rows)["eval_loss"]

    for number, model in enumerate(models):
        for part in (model, tiny.tokenizer()):
            part.save_pretrained(tmp_path / str(number))
    both = [{"model": str(tmp_path / str(number)), "weight": weight} for number, weight in enumerate((3, 1))]
    expected = 0.75 * hidden(both[:1]) + 0.25 * hidden(both[1:])
    assert hidden(both) == pytest.approx(expected) == hidden([{"id": "both", "teachers": both}])


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ({"weight": None, "id": "b"}, {}, "a `weight`, or none"),
        ({"weight": 0}, {}, "`weight` is 0"),
        ({"align_tokenizers": True}, {}, "whole distribution"),
        ({}, {"seq_kd": True}, "`seq_kd` needs `completions`"),
    ],
)
def test_refusals(zoo, tmp_path, second, options, message):
    first, other = entries(zoo)
    with pytest.raises(ValueError, match=message):
        tiny.gkd(zoo, tmp_path, teacher=None, teachers=[first, other | second], **options)
