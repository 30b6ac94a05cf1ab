import json
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from transformers import LlamaConfig

from gkd_plus.cli.init import init
from gkd_plus.cli.machine import Machine
from gkd_plus.cli.main import run
from gkd_plus.cli.shipped import shipped_files
from gkd_plus.report.results import read_run
from tests import tiny
from tests.ranks.launch import ROOT


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(rows):
    Path("my rows: #1.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "my rows: #1.jsonl"


@pytest.mark.parametrize(
    ("models", "row", "expected"),
    [
        (("student", "teacher"), lambda q, a: {"prompt": q}, {"lmbda": 1.0, "dataset_columns": {"question": "prompt"}}),
        (
            ("student", "teacher"),
            lambda q, a: {"question": q, "answer": "7"},
            {"lmbda": 1.0, "eval_metrics": ["answer_match"]},
        ),
        (("t5", "t5_teacher"), lambda q, a: {"prompt": q, "completion": a}, {"cold_start": 0.5}),
    ],
)
def test_the_printed_command_trains_and_scores(zoo, capsys, models, row, expected):
    data = write([row(*pair) for pair in tiny.pairs(20)])
    run(["init", "--student", str(zoo / models[0]), "--teacher", str(zoo / models[1]), "--data", data])
    recipe = yaml.safe_load(Path("recipe.yaml").read_text())
    assert recipe.items() >= expected.items()
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    run([*command[1:], "--max_steps=1", "--max_new_tokens=4"])
    results = read_run(Path(recipe["output_dir"]))
    assert results.task_metrics == recipe["eval_metrics"] and 0 < len(results.columns[1].rows) < 5
    assert not {"max_length", "max_prompt_length", "max_target_length"} & set(recipe)
    with pytest.raises(ValueError, match="exists already"):
        run(["init", "--student=a", "--teacher=b", "--data=c"])


@pytest.mark.parametrize("answered", [False, True])
def test_a_shrunk_student_does_not_train_on_its_own_samples_alone(zoo, answered):
    run(["shrink", str(zoo / "teacher"), "shrunk", "--layers", "1"])
    data = write([{"question": q} | ({"answer": a} if answered else {}) for q, a in tiny.pairs(20)])
    run(["init", "--student", "shrunk", "--teacher", str(zoo / "teacher"), "--data", data])
    recipe = yaml.safe_load(Path("recipe.yaml").read_text())
    assert (recipe["cold_start"], recipe.get("seq_kd", False)) == (0.5, not answered)


def test_a_teacher_that_fits_on_no_card_is_sharded(zoo, capsys):
    shutil.copytree(zoo / "teacher", "large", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "head_dim": 4096}
    LlamaConfig.from_pretrained("large", **sizes).save_pretrained("large")
    data = write([{"question": q} for q, _ in tiny.pairs(20)])
    init(str(zoo / "student"), "large", data, Path("mine/big.yaml"), None, Machine("cuda", 8, 80, True))
    recipe = yaml.safe_load(Path("mine/big.yaml").read_text())
    assert recipe.items() >= {"teacher_sharding": "shard", "dtype": "bfloat16", "bf16": True}.items()
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert command[:2] == ["accelerate", "launch"] and Path(command[3]).is_file() and command[5] == "8"
    init(str(zoo / "student"), "large", data, Path("small.yaml"), None, Machine("cpu", 1, 16, False))
    assert "may not fit" in capsys.readouterr().out


def test_copy_leaves_a_changed_file_alone(capsys):
    run(["copy"])
    assert Path("accelerate_configs/zero3.yaml").read_text() == (ROOT / "accelerate_configs/zero3.yaml").read_text()
    Path("recipes/demo.yaml").write_text("mine")
    run(["copy"])
    assert Path("recipes/demo.yaml").read_text() == "mine" and "recipes/demo.yaml" in capsys.readouterr().out


def test_the_wheel_has_the_recipes_and_the_page():
    for name in ("gkd_plus", "recipes", "accelerate_configs"):
        shutil.copytree(ROOT / name, name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, name)
    code = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    names = set(zipfile.ZipFile(next(Path("dist").glob("*.whl"))).namelist())
    assert names >= {"gkd_plus/report/page.html", *(f"gkd_plus/shipped/{path}" for path in shipped_files())}
    assert "gkd_plus/shipped/recipes/data/sums_test.jsonl" in names


def test_the_run_gets_a_folder_that_is_free(zoo):
    run(["shrink", str(zoo / "teacher"), "runs/recipe", "--layers", "1"])
    run(["init", "--student", "runs/recipe", "--teacher", str(zoo / "teacher"), "--data", write([{"question": "a"}])])
    assert yaml.safe_load(Path("recipe.yaml").read_text())["output_dir"] == "runs/recipe-2"
