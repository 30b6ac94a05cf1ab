import re

import pytest

from gkd_plus.check import suite
from gkd_plus.cli.main import run
from gkd_plus.generation import decoding
from gkd_plus.generation.fixed_batch import FixedBatch
from gkd_plus.losses import rows
from gkd_plus.models import replica
from gkd_plus.models.fast.row_attention import RowByRow
from gkd_plus.models.loading import weights as loading
from tests.cuda_path import Graph, cuda_path
from tests.ranks.launch import accelerate, assert_succeeded, needs_deepspeed


def verdicts(output):
    return dict(re.findall(r"^(.+?)  .*e-0\d  (ok|MISMATCH|FAILED|skipped)", output, re.M))


def test_every_path_passes_alone(capsys):
    run(["check", "--use_cpu"])
    output = capsys.readouterr().out
    assert re.search(r"^transformers +5\.", output, re.M) and len(found := verdicts(output)) == 18
    assert all(verdict == "ok" for name, verdict in found.items() if "flash" not in name and "one call" not in name)


def only(monkeypatch, wanted):
    every = suite.checks
    monkeypatch.setattr(suite, "checks", lambda device: [check for check in every(device) if wanted(check.name)])


def test_the_paths_of_cuda_pass_on_their_stand_ins(monkeypatch, capsys):
    only(monkeypatch, lambda name: "one call" in name or name == "greedy with fixed shapes, bf16")
    with cuda_path(any_dtype=False):
        run(["check", "--use_cpu"])
    assert list(verdicts(capsys.readouterr().out).values()) == ["ok"] * 2 and Graph.replays


@pytest.mark.slow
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
    right = RowByRow.attend
    monkeypatch.setattr(
        RowByRow, "attend", lambda rows, *args, **more: right(RowByRow(rows.shared, [sum(rows.rest)]), *args, **more)
    )


def stop_counting_positions(monkeypatch):
    right = decoding.CausalDecoding.step
    monkeypatch.setattr(decoding.CausalDecoding, "step", lambda self, tokens, idle: right(self, tokens, True))


def keep_stale_weights(monkeypatch):
    right = replica._Copier.owned
    monkeypatch.setattr(
        replica._Copier, "owned", lambda self, key, new, dtype: right(self, key, self.earlier.get(key, new), dtype)
    )


def fail_to_decode(monkeypatch):
    monkeypatch.setattr(FixedBatch, "step", lambda *args, **kwargs: 1 / 0)


def fail_to_load(monkeypatch):
    monkeypatch.setattr(loading, "load_sharded", lambda *args: 1 / 0)


@pytest.mark.parametrize(
    ("fault", "name", "verdict"),
    [
        (break_the_gradient, "loss kernel, fp32", "MISMATCH"),
        (break_the_gradient, "training step, fp32", "MISMATCH"),
        (let_rows_see_each_other, "padding-free SDPA, bf16", "MISMATCH"),
        (stop_counting_positions, "greedy sampler, fp32", "MISMATCH"),
        (keep_stale_weights, "greedy with fixed shapes, bf16", "MISMATCH"),
        (fail_to_decode, "greedy with fixed shapes, fp32", "MISMATCH"),
        (fail_to_load, "sharded teacher, fp32", "FAILED"),
    ],
)
def test_a_broken_path_is_caught(monkeypatch, capsys, fault, name, verdict):
    sound = "random sampler, fp32" if fault is fail_to_load else "sharded teacher, fp32"
    only(monkeypatch, lambda each: each in (name, sound))
    fault(monkeypatch)
    with pytest.raises(SystemExit) as exit:
        run(["check", "--use_cpu"])
    assert exit.value.code == 1 and verdicts(capsys.readouterr().out) == {name: verdict, sound: "ok"}
