"""`gkd-plus sweep`."""

import json
from pathlib import Path

import pytest
import yaml
from datasets import Dataset
from safetensors.torch import load_file
from torch.testing import assert_close

from gkd_plus.cli.main import run
from gkd_plus.report.results import read_run
from gkd_plus.teachers import local_spec
from tests import tiny
from tests.ranks.launch import accelerate, assert_succeeded

RATES = ["--learning_rate", "0", "0.05", "1e-6", "1e30"]


@pytest.fixture
def sweep(flags, tmp_path):
    """The answer is always the same, which only a large enough learning rate teaches in time."""
    rows = [{"question": f"{q} {i}", "answer": "cat"} for i, (q, _) in enumerate(tiny.pairs(24))]
    Dataset.from_list(rows).to_json(tmp_path / "cats.jsonl")
    shared = {"dataset_name": tmp_path / "cats.jsonl", "test_split_size": 8, "eval_metrics": "token_f1", "bf16": False}
    shared |= {"lmbda": 0, "ce_weight": 1, "distill_weight": 0.01, "max_new_tokens": 2, "max_steps": 12}
    return lambda **options: flags(**shared | options)


def steps(folder):
    return json.loads((folder / "trainer_state.json").read_text())["global_step"]


def test_the_best_trial_wins_on_rows_of_its_own_and_its_recipe_gives_its_student(sweep, tmp_path, monkeypatch, capsys):
    loads, load, folder = [], local_spec.load_teacher, tmp_path / "out/sweep"
    monkeypatch.setattr(local_spec, "load_teacher", lambda *args: loads.append(args[0]) or load(*args))
    (tmp_path / "own.yaml").write_text("teacher_model_init_kwargs: {token: hf_secret, dtype: float32}")
    run(["sweep", f"--config={tmp_path / 'own.yaml'}", *sweep(hub_token="hf_secret"), *RATES])
    said, page, best = capsys.readouterr().out, (folder / "sweep.html").read_text(), (folder / "best.yaml").read_text()
    assert len(loads) == 1 and "The best is learning_rate 0.05." in said and "hf_secret" not in said + page + best
    assert yaml.safe_load(best)["learning_rate"] == 0.05 and "Training took token_f1 from" in page
    assert "diverged" in page and "stopped early" in page and steps(folder / "trial-2") == 12
    assert 6 in (steps(folder / "trial-1"), steps(folder / "trial-3"))

    chose = {row["question"] for row in read_run(folder / "trial-1").column("student").rows}
    run(["gkd", "--config", str(folder / "best.yaml"), "--output_dir", str(tmp_path / "again")])
    for each in (folder / "trial-2", tmp_path / "again"):
        scored = {row["question"] for row in read_run(each).column("student").rows}
        assert len(scored) == len(chose) == 4 and scored.isdisjoint(chose)
    assert_close(*(load_file(each / "model.safetensors") for each in (folder / "trial-2", tmp_path / "again")))


@pytest.mark.parametrize("job", ["gkd", "sft"])
def test_any_options_vary_together_and_all_may_finish(sweep, tmp_path, job):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    flags = sweep(max_steps=2, use_peft=True, lmbda=None if job == "sft" else 0, **best)
    axes = ["--lora_target_modules", "q_proj v_proj", "all-linear", "--lora_r", "1", "2"]
    run(["sweep", f"--job={job}", "--finish_all", *flags, *axes])
    trials = sorted((tmp_path / "out/sweep").glob("trial-*"))
    adapters = [json.loads((each / "adapter_config.json").read_text()) for each in trials]
    assert [(len(each["target_modules"]) == 2, each["r"]) for each in adapters] == [(1, 1), (1, 2), (0, 1), (0, 2)]
    assert set(map(steps, trials)) == {2}
    run(["report", *map(str, trials[:2]), "--output", str(tmp_path / "two.html")])
    differences = (tmp_path / "two.html").read_text().partition("settings that differ")[2].partition("</table>")[0]
    assert "<th>adapter.r</th><td>1</td><td>2</td>" in differences and differences.count("<tr>") == 2


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        ([], {}, "Nothing varies"),
        (["--learning_rat", "1", "2"], {}, "Did you mean `learning_rate`"),
        (["--learning_rate", "1", "fast"], {}, "must be a number"),
        (["--beta", "0", "2"], {}, "With beta 2"),
        (["--test_split_size", "4", "8"], {}, "different rows"),
        (["--seed", *map(str, range(65))], {}, "the limit is 64"),
        (RATES, {"eval_metrics": None}, "Set `eval_metrics`"),
        (RATES, {"test_split_size": None}, "Evaluation needs data"),
        (RATES, {"model_name_or_path": "./missing"}, "missing"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(sweep, monkeypatch, words, options, message):
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", None)
    with pytest.raises((ValueError, OSError), match=message):
        run(["sweep", *sweep(**options), *words])


@pytest.mark.slow
def test_ranks_agree_and_share_a_sharded_teacher(sweep, tmp_path):
    launch = "--mixed_precision", "no", "-m", "gkd_plus", "sweep"
    assert_succeeded(accelerate("ddp", 2, *launch, *sweep(teacher_sharding="shard"), *RATES))
    assert yaml.safe_load(Path(tmp_path, "out/sweep/best.yaml").read_text())["learning_rate"] == 0.05
