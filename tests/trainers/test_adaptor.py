import runpy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from gkd_plus import AdaptorConfig, AdaptorTrainer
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
        "hidden_loss": 3 * F.mse_loss(ours.hidden_states[1][mask], theirs.hidden_states[3][mask]),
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


def test_the_example_trains_a_teacher_and_distils_it(tmp_path):
    scores = runpy.run_path(str(ROOT / "examples/classifier.py"))["main"](str(tmp_path))
    assert scores["teacher"] > 0.85 and scores["student"] > 0.85 > scores["untrained student"]
