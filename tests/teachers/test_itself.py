"""The student as its own teacher."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from gkd_plus import AlignmentCollator
from gkd_plus.teachers import itself as averaged
from tests import reference, tiny
from tests.tiny import weights

SYSTEM = "the red river"


def itself(zoo, folder, kind, lora=False, **options):
    usual = {"teacher": None, "teacher_model_kind": kind, "teacher_system_prompt": SYSTEM, "max_steps": 4}
    usual |= {"data": tiny.chats(3), "learning_rate": 0.05, "trainer": {"peft_config": tiny.lora()} if lora else {}}
    return tiny.gkd(zoo, folder, **usual | options)


def at_targets(model, conversations):
    batch = AlignmentCollator(tiny.tokenizer())([{"messages": turns} for turns in conversations])
    return model(batch["input_ids"]).logits[:, :-1][batch["labels"][:, 1:] != -100]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("kind", "rate", "every"), [("base", 0, 1), ("live", 1, 1), ("ema", 0.3, 1), ("ema", 0.5, 2)])
def test_it_equals_a_plain_loop(zoo, tmp_path, lora, kind, rate, every):
    options = {"teacher_update_rate": rate, "teacher_sync_steps": every} if kind == "ema" else {}
    trainer = itself(zoo, tmp_path, kind, lora, **options)
    student, teacher = copy.deepcopy(trainer.model), copy.deepcopy(trainer.model).requires_grad_(False)
    trainer.train()
    if kind == "base" and lora:
        teacher = teacher.unload()
    turns = list(tiny.chats(3)["messages"])
    for step in range(1, 5):
        target = at_targets(teacher, [[{"role": "system", "content": SYSTEM}, *each] for each in turns])
        student.zero_grad()
        reference.loss(at_targets(student, turns), target).backward()
        torch.optim.SGD([p for p in student.parameters() if p.requires_grad], 0.05).step()
        for ours, theirs in zip(student.parameters(), teacher.parameters(), strict=True) if rate else ():
            theirs.lerp_(ours.detach(), rate if step % every == 0 else 0)
    assert_close(weights(trainer.model), weights(student), rtol=1e-4, atol=1e-5)


def test_an_adapters_average_shares_the_base(zoo, tmp_path):
    trainer = itself(zoo, tmp_path, "ema", lora=True, max_steps=1)
    trainer.train()
    own = {p.data_ptr() for p in trainer.model.parameters()}
    copied = trainer.distillation_parts.loaded.all_of(averaged.AveragedTeacher)[0].inner.model.named_parameters()
    assert {name for name, p in copied if p.data_ptr() not in own} == set(weights(trainer.model))


def test_a_16_bit_students_average_loses_no_small_step(zoo, tmp_path):
    options = {"model_init_kwargs": {"dtype": "bfloat16"}, "save_strategy": "steps", "save_steps": 1, "max_steps": 1}
    trainer = itself(zoo, tmp_path, "ema", teacher_update_rate=0.001, **options)
    before = weights(trainer.model)
    trainer.train()
    expected = {name: before[name].float().lerp(after.float(), 0.001) for name, after in weights(trainer.model).items()}
    assert_close(load_file(tmp_path / "checkpoint-1" / averaged.FILE), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "lora"), [("ema", True), ("ema", False), ("base", False)])
def test_checkpoints_keep_the_average(zoo, tmp_path, kind, lora):
    options = {"save_strategy": "steps", "save_steps": 1, "lmbda": 0.5, "max_steps": 6}
    options |= {"teacher_sync_steps": 2, "teacher_update_rate": 0.4} if kind == "ema" else {}
    whole, resumed = (itself(zoo, tmp_path / name, kind, lora, **options) for name in ("whole", "resumed"))
    whole.train()
    resumed.train(str(tmp_path / "whole/checkpoint-3"))
    assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)


def test_the_stored_format_opens(zoo, tmp_path):
    teacher = itself(zoo, tmp_path, "ema", lora=True).distillation_parts.loaded.all_of(averaged.AveragedTeacher)[0]
    stored = Path(__file__).parents[1] / "stored/averaged_teacher_v1"
    teacher.load(stored)
    found = dict(teacher.inner.model.named_parameters())
    assert teacher.updates == 4
    assert all(torch.equal(found[name], value) for name, value in load_file(stored / averaged.FILE).items())


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"teacher": None, "teacher_model_kind": "live"}, True),
        ({"teacher": None, "teacher_model_kind": "ema", "ce_weight": 1.0}, False),
        ({"teacher": "student", "teacher_system_prompt": SYSTEM}, False),
        ({"teacher": "copy"}, True),
        ({"teacher": "tied"}, False),
    ],
)
def test_a_student_that_can_learn_nothing_is_told(zoo, tmp_path, caplog, options, told):
    if options["teacher"] == "copy":
        options = {"teacher": shutil.copytree(zoo / "student", tmp_path / "copy")}
    tiny.gkd(zoo, tmp_path / "out", **options)
    assert ("can learn nothing" in caplog.text) == told


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("EMA", {}, "Choose one of"),
        ("base", {"teacher": "teacher"}, "Name no other teacher"),
        ("live", {"teacher_update_rate": 0.1}, "no effect without `teacher_model_kind: ema`"),
        ("ema", {"teacher_cache_dir": "cache"}, "cannot be cached"),
    ],
)
def test_what_cannot_work_is_refused(zoo, tmp_path, kind, options, message):
    with pytest.raises(ValueError, match=message):
        itself(zoo, tmp_path, kind, **options)
