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

from gkd_plus.cli.first_recipe.teacher import TeachersScore
from gkd_plus.cli.init import Request, init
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
        (
            ("student", "teacher"),
            lambda q, a: {"prompt": q},
            {"lmbda": 1.0, "cold_start": 0.5, "seq_kd": True, "dataset_columns": {"question": "prompt"}},
        ),
        (
            ("student", "teacher"),
            lambda q, a: {"question": q, "answer": "7"},
            {"distill_weight": 0.0, "eval_metrics": ["answer_match"]},
        ),
        (("t5", "t5_teacher"), lambda q, a: {"prompt": q, "completion": a}, {"eval_metrics": ["token_f1"]}),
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
    run(["init", "--student", "shrunk", "--teacher", str(zoo / "teacher"), "--data", data, "--teacher_rows=0"])
    recipe = yaml.safe_load(Path("recipe.yaml").read_text())
    assert (recipe["cold_start"], recipe.get("seq_kd", False)) == (0.5, not answered)


def test_a_teacher_that_fits_on_no_card_is_sharded(zoo, capsys):
    shutil.copytree(zoo / "teacher", "large", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "head_dim": 4096}
    LlamaConfig.from_pretrained("large", **sizes).save_pretrained("large")
    data = write([{"question": q} for q, _ in tiny.pairs(20)])
    init(Request(str(zoo / "student"), "large", data, Path("mine/big.yaml")), Machine("cuda", 8, 80, True))
    recipe = yaml.safe_load(Path("mine/big.yaml").read_text())
    assert recipe.items() >= {"teacher_sharding": "shard", "dtype": "bfloat16", "bf16": True}.items()
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert command[:2] == ["accelerate", "launch"] and Path(command[3]).is_file() and command[5] == "8"
    init(Request(str(zoo / "student"), "large", data, Path("small.yaml")), Machine("cpu", 1, 16, False))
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


def written_for(zoo, data, *flags):
    run(["init", "--student", str(zoo / "student"), "--teacher", str(zoo / "teacher"), "--data", data, *flags])
    return yaml.safe_load(Path("recipe.yaml").read_text())


def test_a_csv_of_labelled_texts_gets_labels_groups_and_the_best_checkpoint_in_both_jobs(zoo, capsys):
    teams = ["billing"] * 110 + ["Legal"] * 10
    rows = [f"{i};red {q} tree;a {a} cat {i};{teams[i]}" for i, (q, a) in enumerate(tiny.pairs(120))]
    Path("tickets.csv").write_text("\n".join(["ID;Subject;Body;Team", *rows]))
    instruction = 'Which team? No {"json"}.'
    recipe = written_for(zoo, "tickets.csv", "--instruction", instruction, "--system_prompt", "Be {brief}.")
    said = capsys.readouterr().out
    assert "The labels are: billing, Legal." in said and "cannot do this task" in said
    expected = {"eval_metrics": ["label_match"], "eval_group_by": "team", "metric_for_best_model": "sample_macro_f1"}
    assert recipe.items() >= expected.items() and recipe["save_steps"] and recipe["load_best_model_at_end"]
    for job in ("gkd", "sft"):
        run([job, "--config=recipe.yaml", "--max_steps=2", "--max_new_tokens=2", f"--output_dir={job}"])
        found = read_run(Path(job))
        assert "fine-tuned" in found.description and "fixed text" in Path(job, "README.md").read_text()
        assert (
            set(found.groups) == {"billing", "Legal"}
            and found.forgetting
            and (job == "gkd") == bool(found.column("teacher"))
        )
        assert (
            f"Be {{brief}}.<|im_end|>\n<|im_start|>user\n{instruction} Answer with"
            in found.columns[0].rows[0]["prompt"]
        )


@pytest.mark.parametrize(
    ("row", "columns", "metric", "group"),
    [
        (lambda q, n: {"text": q, "label": n % 3}, {"question": "text", "answer": "label"}, "label_match", "label"),
        (lambda q, n: {"question": q, "label": "ab"[n % 2]}, {"answer": "label"}, "label_match", "label"),
        (lambda q, n: {"question": q, "answer": str(n), "kind": "ab"[n % 2]}, {}, "answer_match", "kind"),
        (lambda q, n: {"mail": q, "order": json.dumps({"id": n})}, {"answer": "order"}, "json_match", None),
    ],
)
def test_the_kind_of_answer_chooses_the_metric_and_the_groups(zoo, row, columns, metric, group):
    rows = [row(f"a red {q} {n}", n) for n, (q, _) in enumerate(tiny.pairs(20))]
    recipe = written_for(zoo, write(rows), "--teacher_rows=0")
    assert recipe.get("dataset_columns", {}).items() >= columns.items()
    assert (recipe["eval_metrics"][0], recipe.get("eval_group_by")) == (metric, group)
    run(["inspect", "--config=recipe.yaml"])


def test_two_columns_that_could_be_the_answer_are_not_guessed_between(zoo):
    rows = [
        {"ticket": f"a red {q} {n}", "team": "ab"[n % 2], "urgency": n % 3} for n, (q, _) in enumerate(tiny.pairs(20))
    ]
    with pytest.raises(ValueError, match=r"\['team', 'urgency'\] could be the answer.*--dataset_columns"):
        written_for(zoo, write(rows))


@pytest.mark.parametrize(("right", "expected"), [(20, {}), (14, {"reward_threshold": 1.0}), (8, {"lmbda": 0.0})])
def test_the_method_follows_how_often_the_teacher_is_right(zoo, monkeypatch, right, expected):
    def answers(teacher, rows, sampling, seed):
        return [row.last_answer if n < right else [2] for n, row in enumerate(rows)]

    monkeypatch.setattr("gkd_plus.teachers.local.LocalTeacher.completions", answers)
    recipe = written_for(zoo, write([{"question": q, "answer": str(n)} for n, (q, _) in enumerate(tiny.pairs(20))]))
    assert recipe.items() >= expected.items() and ("reward_funcs" in recipe) == (right == 14)
    run(["gkd", "--config=recipe.yaml", "--max_steps=2", "--max_new_tokens=2", "--forgetting_check=false"])


def test_a_teacher_that_always_gives_the_commonest_label_does_not_pass(zoo, monkeypatch, capsys):
    common = tiny.tokenizer().encode("red<|im_end|>")
    monkeypatch.setattr("gkd_plus.teachers.local.LocalTeacher.completions", lambda _, rows, *args: [common] * len(rows))
    rows = [
        {"text": f"a red cat {n}", "day": f"2026-01-0{n % 3}", "kind": "red" if n > 2 else "dog"} for n in range(40)
    ]
    assert written_for(zoo, write(rows))["distill_weight"] == 0 and "is 0.50" in capsys.readouterr().out


def test_labels_that_take_turns_are_seen(zoo):
    rows = [{"question": str(n), "answer": ("red", "dog")[n % 2]} for n in range(2400)]
    assert written_for(zoo, write(rows), "--teacher_rows=0")["eval_metrics"] == ["label_match"]


@pytest.mark.parametrize(
    ("written", "score", "on_teachers_text"), [("3 + 4 = 7", 1.0, True), ("7.", 1.0, False), ("3 + 4 = 7", 0.7, False)]
)
def test_a_good_teacher_with_a_wording_of_its_own_writes_the_cold_start(
    zoo, monkeypatch, written, score, on_teachers_text
):
    records = [{"completion": written, "reference": "7", "scores": {"answer_match": score}}]
    monkeypatch.setattr("gkd_plus.cli.init.score_teacher", lambda *_: TeachersScore("answer_match", records, False))
    data = write([{"question": question, "answer": "7"} for question, _ in tiny.pairs(20)])
    run(["init", "--student", str(zoo / "student"), "--teacher", str(zoo / "teacher"), "--data", data])
    assert yaml.safe_load(Path("recipe.yaml").read_text()).get("seq_kd", False) == on_teachers_text
