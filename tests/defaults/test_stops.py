"""A stop keeps the last finished step, and the resume gives an unbroken run's weights."""

import os
import signal

import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close
from transformers import TrainerCallback

from tests import tiny
from tests.defaults.trainers import NAMES, ROWS, build

RUN = {"max_steps": 4, "optim": "adamw_torch", "learning_rate": 0.01, "lr_scheduler_type": "linear"}
RUN |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


class At(TrainerCallback):
    """It acts in the middle of a step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_substep_end(self, args, state, control, model, **kwargs):
        if state.global_step + 1 == self.step:
            self.action(model)


def poison(model):
    layers = [each for each in model.modules() if isinstance(each, torch.nn.Linear) and each.weight.requires_grad]
    for layer in layers:
        layer.register_forward_hook(lambda module, inputs, output: output * torch.nan)


def fail(model):
    raise KeyError("mine")


STOPS = {
    "SIGTERM": (lambda model: os.kill(os.getpid(), signal.SIGTERM), SystemExit, 3),
    "Ctrl-C": (lambda model: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt, 3),
    "NaN": (poison, FloatingPointError, 2),
    "error": (fail, KeyError, 2),
}


@pytest.fixture(autouse=True)
def usual_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def with_dropout(name):
    task = {"Seq2SeqGKD": "SEQ_2_SEQ_LM", "Embedding": None, "Adaptor": None}.get(name, "CAUSAL_LM")
    return {"peft_config": tiny.lora(lora_dropout=0.3, task_type=task)} if task else {}


@pytest.mark.parametrize("name", NAMES)
def test_every_trainer_goes_on_from_every_stop(zoo, tmp_path, name, caplog):
    whole = build(name, zoo, tmp_path / "whole", trainer=with_dropout(name), **RUN)
    whole.train()
    for stop, (action, error, saved) in STOPS.items():
        caplog.clear()
        parts = with_dropout(name) | {"callbacks": [At(3, action)]}
        with pytest.raises(error) as raised:
            build(name, zoo, tmp_path / stop, trainer=parts, **RUN, enable_jit_checkpoint=stop == "SIGTERM").train()
        assert [path.name for path in (tmp_path / stop).glob("checkpoint-*")] == [f"checkpoint-{saved}"]
        assert "The run is saved in" in caplog.text + str([raised.value, vars(raised.value)])
        resumed = build(name, zoo, tmp_path / stop, trainer=with_dropout(name), **RUN)
        resumed.train(resume_from_checkpoint=True)
        assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0, msg=stop)


def test_a_programs_own_handler_is_called_after_the_save(zoo, tmp_path):
    saved = []
    before = signal.signal(signal.SIGTERM, lambda *_: saved.extend(tmp_path.glob("checkpoint-*")))
    try:
        trainer = build("GKD", zoo, tmp_path, trainer={"callbacks": [At(2, STOPS["SIGTERM"][0])]}, **RUN)
        trainer.train()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert saved == [tmp_path / "checkpoint-2"] and trainer.state.global_step == 4


@pytest.mark.parametrize("name", ["GKD", "SFT alone"])
def test_a_streams_bad_row_loses_no_step(zoo, tmp_path, monkeypatch, name):
    monkeypatch.setattr("gkd_plus.data.summary.STREAM_ROWS", 2)
    monkeypatch.setattr("gkd_plus.data.prepare._LOOKED_AT", 2)
    stream = Dataset.from_list(ROWS * 3 + [{"question": None, "answer": "dog"}]).to_iterable_dataset()
    monkeypatch.setattr(Dataset, "from_list", lambda rows: stream)
    trainer = build(name, zoo, tmp_path, **RUN | {"max_steps": 20})
    with pytest.raises(ValueError, match="row 36.*The run is saved in"):
        trainer.train()
    assert trainer.state.global_step > 5 and (tmp_path / f"checkpoint-{trainer.state.global_step}").is_dir()


def test_a_whole_checkpoint_is_never_written_again(zoo, tmp_path):
    stamps = []

    class Looks(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == 3  # The epoch's end then saves it again.

        def on_save(self, *args, **kwargs):
            files = (path for path in tmp_path.glob("checkpoint-3/*") if path.name != "trainer_state.json")
            stamps.append({path.name: path.stat().st_mtime_ns for path in files})

    options = {"save_strategy": "epoch", "eval_strategy": "epoch", "load_best_model_at_end": True, "max_steps": 3}
    trainer = build("GKD", zoo, tmp_path, trainer={"callbacks": [Looks()], "eval_dataset": ROWS[:2]}, **options)
    trainer.train()
    assert len(stamps) == 2 and stamps[0] == stamps[1] and "optimizer.pt" in stamps[0]
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-3")


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_an_evaluation_that_failed_is_made_up(zoo, tmp_path, strategy):
    def trainer(*scores):
        left = iter(scores)
        options = {
            "eval_strategy": strategy,
            "save_strategy": strategy,
            "eval_steps": 3,
            "save_steps": 3,
            "max_steps": 9,
        }
        options |= {"load_best_model_at_end": True, "metric_for_best_model": "sample_metric_1"}
        return build(
            "GKD",
            zoo,
            tmp_path,
            trainer={"eval_dataset": tiny.chats(1, seed=1)},
            eval_metrics=[lambda: [next(left)]],
            **options,
        )

    with pytest.raises(ValueError, match="checkpoint-6"):
        trainer(0.1).train()
    resumed = trainer(0.9, 0.5)
    resumed.train(resume_from_checkpoint=True)
    assert tiny.logged(resumed, "eval_sample_metric_1") == [0.1, 0.9, 0.5]
    assert resumed.state.best_model_checkpoint == str(tmp_path / "checkpoint-6")
