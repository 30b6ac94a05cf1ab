import runpy

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close
from torch.utils.data import TensorDataset
from transformers import AutoModelForSequenceClassification

from gkd_plus import AdaptorConfig, AdaptorTrainer, shrink_model
from tests import reference, tiny
from tests.ranks.launch import ROOT
from tests.tiny import Classifier, logged, weights

FEATURES = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(FEATURES, FEATURES[:, :3].argmax(1))


def build(folder, trainer=None, **options):
    torch.manual_seed(0)
    defaults = {"model": Classifier(5), "adaptor": Classifier.adaptor, "train_dataset": DATA, "eval_dataset": DATA}
    return AdaptorTrainer(args=AdaptorConfig(str(folder), **tiny.SGD | options), **defaults | (trainer or {}))


def test_summed_losses_accumulation_clipping_and_a_custom_optimizer_match_a_plain_loop(tmp_path):
    def parts():
        torch.manual_seed(0)
        model = Classifier(5)
        optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    model, *optimizers = parts()
    extra = {"model": model, "optimizers": optimizers, "batch_postprocessor": lambda batch: (2 * batch[0], batch[1])}
    build(tmp_path, extra, max_steps=-1, num_train_epochs=3, gradient_accumulation_steps=4, max_grad_norm=0.2).train()
    plain, optimizer, scheduler = parts()
    for _ in range(3):
        optimizer.zero_grad()
        (1.5 * F.cross_entropy(plain(2 * FEATURES)[0], DATA.tensors[1])).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.2)
        optimizer.step(), scheduler.step()
    assert_close(weights(model), weights(plain))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"saves_per_epoch": 2}, [2, 4, 6, 8, 10, 12]),
        ({"saves_per_epoch": 1, "save_every_epochs": 2}, [8, 12]),
        ({"save_strategy": "steps", "save_steps": 5}, [5, 10, 12]),
    ],
)
def test_checkpoints_and_their_callback(tmp_path, options, steps):
    seen = []
    trainer = build(
        tmp_path,
        {"checkpoint_callback": lambda model, step: seen.append(step)},
        max_steps=-1,
        num_train_epochs=3,
        **options,
    )
    trainer.train()
    assert seen == steps and {path.name for path in tmp_path.glob("checkpoint-*")} == {f"checkpoint-{s}" for s in steps}


def test_mixed_precision_tensorboard_and_metrics(tmp_path):
    metrics = {"compute_metrics": lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}}
    trainer, dtypes = build(tmp_path, metrics, bf16=True, report_to="tensorboard", max_steps=40), set()
    trainer.model.head.register_forward_hook(lambda _, args, out: dtypes.add(out.dtype))
    trainer.train()
    assert trainer.evaluate()["eval_accuracy"] > 0.8 and dtypes == {torch.bfloat16}
    events = EventAccumulator(str(min(tmp_path.rglob("events.*"))))
    assert len(events.Reload().Scalars("train/task_loss")) == 40


def test_projections_are_trained_resumed_and_not_exported(tmp_path):
    options = {"hidden_weight": 1.0, "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    teacher = {"teacher_model": Classifier(9)}
    whole, resumed = build(tmp_path, teacher, **options), build(tmp_path, teacher, **options)
    before = weights(whole.model)["gkd_plus_projection_0"]
    whole.train(), resumed.train(str(tmp_path / "checkpoint-2"))
    assert not torch.equal(before, whole.model.gkd_plus_projection_0)
    assert_close(weights(resumed.model), weights(whole.model))
    whole.save_model()
    Classifier(5).load_state_dict(load_file(tmp_path / "model.safetensors"))


def test_terms_on_dict_batches_match_the_reference(tmp_path):
    student, teacher = (tiny.model(seed=seed, layers=2 * seed, attn_implementation="eager") for seed in (1, 2))
    batch = dict(tiny.tokenizer()([q for q, _ in tiny.pairs(4)], padding=True, return_tensors="pt"))
    wanted, mask = {"output_hidden_states": True, "output_attentions": True}, batch["attention_mask"].bool()
    ours, theirs = student(**batch, **wanted), teacher(**batch, **wanted)
    expected = {
        "divergence": reference.loss(ours.logits[mask], theirs.logits[mask], distill_temperature=2.0),
        "hidden_loss": F.mse_loss(ours.hidden_states[1][mask], theirs.hidden_states[3][mask]),
        "attention_loss": (ours.attentions[1] - theirs.attentions[2])
        .square()
        .mean(1)[mask[:, :, None] & mask[:, None]]
        .mean(),
    }

    def adaptor(batch, out):
        masks = dict.fromkeys(("logits_mask", "inputs_mask"), batch["attention_mask"])
        return {"logits": out.logits, "hidden": out.hidden_states[1:], "attention": out.attentions, **masks}

    extra = {
        "model": student,
        "teacher_model": teacher,
        "adaptor": adaptor,
        "batch_postprocessor": lambda b: b | wanted,
    }
    extra["train_dataset"] = [{key: values[i] for key, values in batch.items()} for i in range(4)]
    maps = {"hidden_layer_map": {0: 2}, "attention_layer_map": {1: 2}}
    trainer = build(tmp_path, extra, distill_temperature=2.0, hidden_weight=3.0, attention_weight=1.0, **maps)
    trainer.train()
    for name, value in expected.items():
        assert logged(trainer, name) == [pytest.approx(value.item(), rel=1e-5)]


@pytest.mark.parametrize(
    ("result", "extra", "message"),
    [
        ({}, {}, "nothing to optimise"),
        ({"loss": 1}, {}, "keys out of"),
        ({}, {"teacher_model": Classifier(5)}, "needs `logits`"),
    ],
)
def test_a_wrong_adaptor_is_refused_before_training(tmp_path, result, extra, message):
    with pytest.raises(ValueError, match=message):
        build(tmp_path, {"adaptor": lambda batch, outputs: result} | extra)


def test_several_teachers_each_get_their_own_batch_and_teach_their_mean(tmp_path):
    torch.manual_seed(1)
    student, teachers = Classifier(5), [Classifier(9), Classifier(5)]
    rows = [{"student": [x], "teachers": [[2 * x], [-x]]} for x in FEATURES[:4]]
    ours, theirs = student(FEATURES[:4]), [teachers[0](2 * FEATURES[:4]), teachers[1](-FEATURES[:4])]
    mean = sum((each[0] / 2).softmax(-1) for each in theirs) / 2
    extra = {"model": student, "teacher_model": teachers, "train_dataset": rows}
    extra["adaptor"] = lambda batch, out: {
        "logits": out[0],
        "hidden": [out[1], out[2]],
        "inputs_mask": torch.ones(4, 2),
    }
    trainer = build(tmp_path, extra, distill_temperature=2.0, hidden_weight=0.5, hidden_layer_weights=[3.0, 0.5])
    firsts = F.mse_loss(F.linear(ours[1], student.gkd_plus_projection_0), theirs[0][1]) + F.mse_loss(
        ours[1], theirs[1][1]
    )
    hidden = (3 * firsts + 0.5 * sum(F.mse_loss(ours[2], each[2]) for each in theirs)) / 4
    loss = reference.loss(ours[0], 2 * mean.log(), distill_temperature=2.0) + 0.5 * hidden
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    assert all(teacher.training for teacher in teachers)


def test_teachers_by_name_have_weights_and_the_squared_error_is_of_their_mean(tmp_path):
    names = [tiny.save_head(tmp_path / str(seed), seed=seed) for seed in range(3)]
    student, *teachers = map(AutoModelForSequenceClassification.from_pretrained, names)
    ids = torch.randint(5, 20, (4, 6), generator=torch.Generator().manual_seed(0))
    wanted = F.mse_loss(student(ids).logits, 0.75 * teachers[0](ids).logits + 0.25 * teachers[1](ids).logits)
    extra = {"model": student, "train_dataset": [{"input_ids": row} for row in ids]}
    listed = [{"model": names[1], "weight": 3}, {"model": names[2], "weight": 1}]
    trainer = build(
        tmp_path, extra | {"adaptor": lambda batch, out: {"logits": out.logits}}, teachers=listed, logits_loss="mse"
    )
    assert trainer.train().training_loss == pytest.approx(wanted.item(), rel=1e-5)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_logit_is_a_score_and_never_gets_a_softmax(tmp_path, shape):
    extra = {"teacher_model": Classifier(9), "adaptor": lambda batch, out: {"logits": out[2].reshape(shape)}}
    trainer = build(tmp_path, extra, per_device_train_batch_size=16)
    wanted = F.mse_loss(trainer.model(FEATURES)[2], trainer.teacher_model(FEATURES)[2]).item()
    assert trainer.train().training_loss == pytest.approx(wanted, rel=1e-5)
    with pytest.raises(ValueError, match="loss would be 0"):
        build(tmp_path, extra, logits_loss="softmax")


@pytest.mark.parametrize("first", [0, 1])
def test_layers_are_paired_as_they_were_shrunk(tmp_path, first):
    teacher = tiny.model(layers=6, output_hidden_states=True)
    extra = {"model": shrink_model(teacher, [0, 1]), "teacher_model": teacher}
    extra["train_dataset"] = [{"input_ids": torch.arange(5, 9)}]
    extra["adaptor"] = lambda batch, out: {"hidden": out.hidden_states[first:]}
    weights = [1.0] * (2 - first) + [0.0]  # A model's last state has been through its final norm.
    trainer = build(tmp_path, extra, distill_weight=0.0, hidden_weight=1.0, hidden_layer_weights=weights)
    assert trainer.train().training_loss == 0


def test_a_teacher_keeps_the_columns_that_only_it_takes(tmp_path):
    class Shifted(Classifier):
        def forward(self, features, shift):
            return super().forward(features + shift)

    rows = Dataset.from_dict({"features": FEATURES, "shift": FEATURES.flip(0), "note": ["text"] * 16})
    extra = {"teacher_model": Shifted(5), "adaptor": lambda batch, out: {"logits": out[0]}, "train_dataset": rows}
    trainer = build(tmp_path, extra, remove_unused_columns=True, per_device_train_batch_size=16)
    wanted = reference.loss(trainer.model(FEATURES)[0], trainer.teacher_model(FEATURES, FEATURES.flip(0))[0])
    assert trainer.train().training_loss == pytest.approx(wanted.item(), rel=1e-5)


def test_loss_options_that_an_adaptor_replaces_are_refused(tmp_path):
    for extra, options in (({"compute_loss_func": print}, {}), ({}, {"label_smoothing_factor": 0.1})):
        with pytest.raises(ValueError, match="label_smoothing_factor.*compute_loss_func"):
            build(tmp_path, extra, **options)


def test_the_example_trains_a_teacher_and_distils_it(tmp_path):
    scores = runpy.run_path(str(ROOT / "examples/classifier.py"))["main"](str(tmp_path))
    assert scores["teacher"] > 0.85 and scores["student"] > 0.85 > scores["untrained student"]
