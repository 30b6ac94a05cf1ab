"""A run that held rows out at random, and cut them at 1,024 tokens, goes on and is scored as it began."""

import json
import shutil
from pathlib import Path

import pytest
from datasets import Dataset
from safetensors.torch import load_file
from torch.testing import assert_close

from gkd_plus.cli.main import run
from gkd_plus.cli.recipes.recipe import parse_recipe


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("random_split"), tmp_path / "stored"))


def read(path):
    return json.loads(Path(path).read_text())


def assert_same_adapter(*folders):
    assert_close(
        *(load_file(f"{each}/checkpoint-2/adapter_model.safetensors") for each in folders), rtol=1e-3, atol=1e-5
    )


@pytest.mark.parametrize(("job", "name"), [("gkd", "run"), ("sft", "sft")])
def test_a_command_resumes_it_and_so_does_the_next(job, name, caplog):
    shutil.copytree(name, "before")
    shutil.rmtree(f"{name}/checkpoint-2")
    run([job, "--config", f"{name}.yaml", "--resume_from_checkpoint=true"])
    assert_same_adapter(name, "before")
    run([job, "--config", f"{name}.yaml", "--resume_from_checkpoint=true", "--max_steps=3"])
    assert "differs" not in caplog.text and Path(name, "earlier/1/adapter_model.safetensors").exists()


@pytest.mark.parametrize(("job", "name"), [("gkd", "run"), ("sft", "sft")])
def test_a_program_resumes_it(job, name):
    recipe = parse_recipe(job, ["--config", f"{name}.yaml", "--output_dir=resumed"])
    rows = Dataset.from_json("rows.jsonl").train_test_split(0.3, seed=42)
    recipe.trainer(rows["train"], rows["test"]).train(f"{name}/checkpoint-1")
    assert_same_adapter("resumed", name)


def test_it_is_scored_on_its_own_rows():
    before, prompts = read("run/eval.json"), [row["prompt"] for row in read("run/samples/student-0.json")["rows"]]
    run(["eval", "--config", "run.yaml"])
    assert [row["prompt"] for row in read("run/samples/student-0.json")["rows"]] == prompts
    for role in ("base", "student", "teacher"):
        assert read("run/eval.json")[role] == pytest.approx(before[role], rel=1e-3)


def test_its_cache_trains_and_grows():
    before = read("cached/trainer_state.json")["log_history"]
    run(["cache", "--config", "cached.yaml"])
    run(["gkd", "--config", "cached.yaml"])
    for key in ("loss", "eval_loss"):
        found = (
            [entry[key] for entry in log if key in entry]
            for log in (before, read("cached/trainer_state.json")["log_history"])
        )
        assert next(found) == pytest.approx(next(found), rel=1e-4)


def test_a_new_run_in_its_folder_follows_todays_rules_and_keeps_its_files():
    before = {path.relative_to("run"): path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    recipe = parse_recipe("gkd", ["--config", "run.yaml", "--max_steps=1"])
    trainer = recipe.trainer(*recipe.datasets())
    trainer.train()
    assert max(len(row["input_ids"]) for rows in (trainer.train_dataset, trainer.eval_dataset) for row in rows) > 1024
    assert all(Path("run/earlier/1", name).read_bytes() == content for name, content in before.items())
