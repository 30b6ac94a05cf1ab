"""`output_dir` belongs to one run, and nothing in it is ever lost."""

import errno
import json
import os
import shutil
from types import SimpleNamespace

import pytest
from peft import AutoPeftModelForCausalLM
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainerCallback

import gkd_plus
from gkd_plus.cli.main import run
from tests import tiny
from tests.tiny import chats, weights

SAVING = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "learning_rate": 0.01}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def gkd(zoo, out):
    return lambda *models, **options: tiny.gkd(zoo, out, *models, **SAVING | options)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def finished(trainer):
    trainer.train(), trainer.save_model(), trainer.save_state()
    return trainer


class Kill(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 3:
            raise KeyboardInterrupt


def test_a_killed_run_resumes_from_its_own_checkpoint(gkd, out):
    finished(gkd(max_steps=6))
    first, other = contents(out), {"max_steps": 6, "data": chats(8, seed=5)}
    with pytest.raises(KeyboardInterrupt):
        gkd(trainer={"callbacks": [Kill()]}, **other).train()
    resumed = gkd(**other)
    resumed.train(resume_from_checkpoint=True)
    assert contents(out / "earlier/1") == first
    assert_close(weights(resumed.model), weights(finished(gkd(**other)).model), rtol=0, atol=0)


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_only_the_new_model_is_loaded_and_the_users_files_stay(gkd, out, order, caplog):
    out.mkdir()
    own = {
        "notes.txt": "mine",
        "eval.json": "[]",
        "samples/rows-1.json": "[]",
        "checkpoint-best/a": "b",
        "README.md": "mine",
    }
    for name, text in own.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(text)
    for lora in order:
        trainer = finished(
            gkd(trainer={"peft_config": tiny.lora()} if lora else {}, max_steps=2, save_merged_model=True)
        )
    assert [(out / name).exists() for name in ("adapter_config.json", "merged", "model.safetensors")] == [
        lora,
        lora,
        not lora,
    ]
    saved = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(out)
    assert_close(saved.state_dict(), trainer.model.state_dict())
    assert all((out / name).read_text() == text for name, text in own.items()) and "is now in" in caplog.text


def test_the_report_of_a_rerun_shows_only_the_new_run(gkd, out):
    for question, steps in (("old question", 4), ("new question", 2)):
        held_out = {"eval_dataset": [{"question": question, "answer": "a"}]}
        trainer = gkd(trainer=held_out, max_steps=steps, eval_generate=True, eval_strategy="steps", eval_steps=2)
        trainer.evaluate()
        finished(trainer)
    run(["report", str(out)])
    page = (out / "report.html").read_text()
    assert "new question" in page and "Step 0" in page and "old question" not in page and "Step 4" not in page
    assert sorted(path.name for path in out.glob("earlier/*/samples/*")) == [f"eval-{step}.json" for step in (0, 2, 4)]
    assert all("old question" in path.read_text() for path in out.glob("earlier/1/samples/*"))


def test_a_first_run_sets_nothing_aside(gkd, out, caplog):
    trainer = gkd(
        trainer={"eval_dataset": chats(2, seed=9)}, eval_generate=True, max_new_tokens=32, teacher="tied_teacher"
    )
    trainer.evaluate()
    finished(trainer)
    assert not (out / "earlier").exists() and "gkd_plus:" not in caplog.text


def test_the_teachers_folder_is_refused_and_the_students_is_copied(zoo, gkd, out):
    shutil.copytree(zoo / "student", out)
    before = contents(out)
    for teacher in (str(out), AutoModelForCausalLM.from_pretrained(out)):
        with pytest.raises(ValueError, match="teacher's folder"):
            gkd("student", teacher)
    with pytest.raises(ValueError, match="teacher's folder"):
        gkd_plus.EmbeddingTrainer(
            str(zoo / "bert"), gkd_plus.EmbeddingConfig(str(out), **tiny.QUIET), teacher_model=out
        )
    trainer = gkd(str(out))
    trainer.train()
    assert (out / "model.safetensors").exists() and contents(out / "earlier/1") == before


@pytest.mark.parametrize(("change", "named"), [({}, None), ({"beta": 1.0}, "`beta` was 0.5 and is now 1.0")])
def test_a_resume_names_what_has_changed(gkd, caplog, change, named):
    gkd(max_steps=2).train()
    gkd(max_steps=3, **change).train(resume_from_checkpoint=True)
    said = [message for message in caplog.messages if "This run differs" in message]
    assert [(named in message, message.count(" was ")) for message in said] == [(True, 1)] * bool(named)


def test_a_resume_with_another_student_teacher_data_optimizer_or_schedule_is_refused_and_changes_nothing(gkd, out):
    lora = {"trainer": {"peft_config": tiny.lora()}}
    finished(gkd(max_steps=2, **lora))
    before = contents(out)
    changes = {
        "the student's base": {"student": "tied"},
        "has rank 2": {"trainer": {"peft_config": tiny.lora(r=4)}},
        "lora_alpha": {"trainer": {"peft_config": tiny.lora(lora_alpha=3)}},
        "use_rslora": {"trainer": {"peft_config": tiny.lora(use_rslora=True)}},
        "target_modules": {"trainer": {"peft_config": tiny.lora(target_modules=["q_proj"])}},
        "the kind of student": {"trainer": {}},
        "the checksum of the teacher": {"teacher": "tied_teacher"},
        "teacher_system_prompt": {"teacher_system_prompt": "cat"},
        "the training data": {"data": chats(8, seed=3)},
        "rows in a step": {"per_device_train_batch_size": 2},
        "`seed`": {"seed": 1},
        "`optim`": {"optim": "sgd"},
        "`learning_rate`": {"learning_rate": 0.02},
        "`lr_scheduler_type`": {"lr_scheduler_type": "cosine"},
    }
    for named, change in changes.items():
        with pytest.raises(ValueError, match=f"cannot resume.*{named}.*model_name_or_path"):
            gkd(max_steps=3, **lora | change).train(resume_from_checkpoint=True)
    assert contents(out) == before


@pytest.mark.parametrize("steps", [3, 4])  # In the middle of an epoch, and at its end.
def test_a_finished_run_takes_no_more_steps(gkd, out, caplog, steps):
    first = finished(gkd(max_steps=steps))
    before, again = contents(out), gkd(max_steps=steps)
    again.train(resume_from_checkpoint=True)
    assert again.state.global_step == steps and "nothing left to train" in caplog.text
    assert_close(weights(again.model), weights(first.model), rtol=0, atol=0)
    assert contents(out) == before


def test_a_file_that_was_edited_or_put_there_is_never_overwritten(gkd, out):
    trainer = finished(gkd(trainer={"eval_dataset": chats(2)}, eval_generate=True))
    trainer.evaluate(), trainer.save_metrics("train", {"a": 1}), run(["report", str(out)])
    names = [name for name in contents(out) if name.parts[0] not in ("checkpoint-1", "gkd_plus_files.json")]
    for name in names:
        (out / name).write_bytes((out / name).read_bytes() + b"\n \n")
    edited = {contents(out)[name] for name in names}
    trainer.evaluate(), trainer.save_model(), trainer.save_state(), trainer.save_metrics("train", {"a": 2})
    run(["report", str(out)])
    assert len(names) > 10 and edited <= set(contents(out).values())


@pytest.mark.parametrize("inside", ["", "merged", "checkpoint-1"])
def test_an_adapter_is_not_saved_over_its_base(zoo, gkd, out, inside):
    shutil.copytree(zoo / "student", out / inside)
    with pytest.raises(ValueError, match="base .* lies in `output_dir`"):
        gkd(str(out / inside), trainer={"peft_config": tiny.lora()})


def cut(path):
    path.write_bytes(path.read_bytes()[:-50])


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("optimizer.pt", lambda path: path.unlink()),
        ("optimizer.pt", cut),
        ("model.safetensors", cut),
        ("model.safetensors", lambda path: path.unlink()),
    ],
)
def test_a_harmed_checkpoint_is_named_and_skipped(gkd, out, caplog, name, harm):
    whole = finished(gkd(max_steps=4, lr_scheduler_type="linear"))
    harm(out / "checkpoint-4" / name)
    resumed = gkd(max_steps=4, lr_scheduler_type="linear")
    resumed.train(resume_from_checkpoint=True)
    assert any("checkpoint-4 is skipped" in line and (name in line or "weights" in line) for line in caplog.messages)
    assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)
    assert (out / "earlier/1/checkpoint-4").is_dir() and (out / "checkpoint-2").is_dir()


def test_a_checkpoint_that_is_asked_for_by_name(gkd, out, caplog):
    gkd(max_steps=2, save_only_model=True).train()
    for wanted in (str(out / "checkpoint-2"), True):
        with pytest.raises(ValueError, match=r"lacks \['optimizer.pt'.*model_name_or_path"):
            gkd(max_steps=3, save_strategy="no").train(resume_from_checkpoint=wanted)
    cut(out / "checkpoint-2/model.safetensors")
    with pytest.raises(ValueError, match="model.safetensors is cut short"):
        gkd(max_steps=3).train(resume_from_checkpoint=str(out / "checkpoint-2"))


def failing(number):
    def fail(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_folder_that_cannot_take_the_run_is_refused_before_step_1(gkd, monkeypatch):
    trainer = gkd()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Cannot write to .*Read-only"):
        patch.setattr("tempfile.TemporaryFile", failing(errno.EROFS))  # Permissions would not stop root.
        trainer.train()
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match="MiB free"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_disk_that_fills_up_is_named_and_the_run_resumes(gkd, out):
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillsUp(TrainerCallback):
        def on_save(self, *args, **kwargs):
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (80_000, usual[1])
            )  # Room for the weights, not for the optimizer.

    try:
        with pytest.raises(OSError, match="checkpoint-4, because its disk is full"):
            gkd(max_steps=4, trainer={"callbacks": [FillsUp()]}, logging_steps=9).train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    gkd(max_steps=4).train(resume_from_checkpoint=True)
    assert json.loads((out / "checkpoint-4/gkd_plus_run.json").read_text())["format_version"] == 1


def test_a_second_job_in_a_live_folder_is_refused(gkd, out):
    class Intrudes(TrainerCallback):
        def on_save(self, *args, **kwargs):
            before = contents(out)
            with pytest.raises(ValueError, match="Another job is writing"):
                gkd().train()
            assert contents(out) == before

    gkd(trainer={"callbacks": [Intrudes()]}).train()
    assert gkd().train().global_step == 1


def test_a_new_run_from_one_of_the_folders_checkpoints_is_refused(gkd, out):
    gkd(max_steps=2).train()
    before = contents(out)
    with pytest.raises(ValueError, match="taken for a checkpoint of its own"):
        gkd(str(out / "checkpoint-2")).train()
    assert contents(out) == before


def test_another_folder_holds_only_the_latest_student_and_loses_none(gkd, tmp_path):
    gkd(trainer={"peft_config": tiny.lora()}).save_model(tmp_path / "other")
    trainer = gkd()
    trainer.save_model(tmp_path / "other"), trainer.train(), trainer.save_model(tmp_path / "other")
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "other").state_dict(), trainer.model.state_dict())
    assert [path.name for path in tmp_path.glob("other/earlier/*/*.safetensors")] == ["adapter_model.safetensors"]
