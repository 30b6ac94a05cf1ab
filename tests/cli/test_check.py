import re

import pytest

from gkd_plus.check import suite
from gkd_plus.cli.main import run
from gkd_plus.generation import decoding
from gkd_plus.layouts import flat
from gkd_plus.losses import rows
from gkd_plus.teachers import loading
from tests.ranks.launch import accelerate, assert_succeeded, needs_deepspeed, python


def verdicts(output):
    return dict(re.findall(r"^(.+?)  .*e-0\d  (ok|MISMATCH|FAILED|skipped)", output, re.M))


def test_every_path_passes_alone():
    done = python("-m", "gkd_plus", "check", "--use_cpu")
    assert_succeeded(done)
    found = verdicts(done.stdout)
    assert re.search(r"^transformers +5\.", done.stdout, re.M)
    assert len(found) == 12 and all(verdict == "ok" for name, verdict in found.items() if "flash" not in name)


@needs_deepspeed
def test_every_path_passes_under_zero3():
    done = accelerate("zero3", 2, "-m", "gkd_plus", "check", "--use_cpu")
    assert_succeeded(done)
    assert "2 (ZeRO-3)" in done.stdout
    assert verdicts(done.stdout)["step with a sharded, offloaded teacher, bf16"] == "ok"


def break_the_gradient(monkeypatch):
    right = rows.value_and_gradient
    monkeypatch.setattr(rows, "value_and_gradient", lambda *args: (lambda v, g: (v, 1.01 * g))(*right(*args)))


def let_rows_see_each_other(monkeypatch):
    right = flat.row_attention_inputs
    monkeypatch.setattr(flat, "row_attention_inputs", lambda shared, lengths: right(shared, [sum(lengths)]))


def stop_counting_positions(monkeypatch):
    right = decoding.CausalDecoding.step
    monkeypatch.setattr(decoding.CausalDecoding, "step", lambda self, tokens, idle: right(self, tokens, True))


def fail_to_load(monkeypatch):
    monkeypatch.setattr(loading, "load_sharded", lambda *args: 1 / 0)


@pytest.mark.parametrize(
    ("fault", "name", "verdict"),
    [
        (break_the_gradient, "loss kernel, fp32", "MISMATCH"),
        (break_the_gradient, "training step, fp32", "MISMATCH"),
        (let_rows_see_each_other, "padding-free SDPA, bf16", "MISMATCH"),
        (stop_counting_positions, "greedy sampler, fp32", "MISMATCH"),
        (fail_to_load, "sharded teacher, fp32", "FAILED"),
    ],
)
def test_a_broken_path_is_caught(monkeypatch, capsys, fault, name, verdict):
    every = suite.checks
    sound = "random sampler, fp32" if fault is fail_to_load else "sharded teacher, fp32"
    monkeypatch.setattr(suite, "checks", lambda device: [c for c in every(device) if c.name in (name, sound)])
    fault(monkeypatch)
    with pytest.raises(SystemExit) as exit:
        run(["check", "--use_cpu"])
    assert exit.value.code == 1 and verdicts(capsys.readouterr().out) == {name: verdict, sound: "ok"}
