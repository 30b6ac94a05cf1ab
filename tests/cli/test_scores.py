"""From a recipe to the scores of its student."""

import json
import shutil

import pytest
from transformers import AutoModelForCausalLM

from gkd_plus.cli.main import run
from gkd_plus.report.results import read_run
from tests.ranks.launch import accelerate, assert_succeeded, needs_deepspeed

OWN_METRIC = """
def letters(completions, question):
    return [len(each) + len(text) for each, text in zip(completions, question)]
"""


@pytest.fixture
def scored(flags, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_METRIC)
    shared = {
        "eval_dataset_name": tmp_path / "held_out.jsonl",
        "max_eval_samples": 5,
        "max_new_tokens": 4,
        "bf16": False,
    }
    shared |= {"eval_metrics": f"{tmp_path / 'mine.py'}:letters", "use_peft": True, "learning_rate": 0.05}
    return lambda **options: flags(**shared | options)


def roles(folder):
    return [column.role for column in read_run(folder).columns]


def test_a_run_ends_with_scores_and_an_export_that_names_them(zoo, tmp_path, scored, capsys):
    run(["gkd", *scored(save_merged_model=True, lmbda=1, disable_tqdm=False)])
    out, err = capsys.readouterr()
    assert "Training took letters from" in out and "{'" not in out + err
    assert "loss=" in err and "tokens/s=" in err
    assert roles(tmp_path / "out") == ["base", "student", "teacher"]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out/merged").config.use_cache
    card = (tmp_path / "out/merged/README.md").read_text().replace("\\", "")
    assert "student, distilled from teacher" in card and str(zoo) not in card
    assert f"| {read_run(tmp_path / 'out').score('teacher', 'letters')} |" in card


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_readme_of_the_users_stays(tmp_path, flags, use_peft):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("Mine.")
    run(["gkd", *flags(lmbda=0, use_peft=use_peft)])
    assert (tmp_path / "out/README.md").read_text() == "Mine."


@pytest.mark.parametrize("teacher", ["teacher", None])
def test_sft_is_inspected_scored_and_evaluated(tmp_path, scored, capsys, teacher):
    options = scored(teacher=teacher)
    run(["inspect", "--job=sft", *options])
    assert "[[" in capsys.readouterr().out
    run(["sft", *options])
    assert "Training took letters from" in capsys.readouterr().out
    trained = read_run(tmp_path / "out")
    run(["eval", "--job=sft", *options])
    results = json.loads((tmp_path / "out/eval.json").read_text())
    assert ("teacher" in results) == ("divergence" in results["student"]) == bool(teacher)
    assert results["student"]["letters"] == trained.score("student", "letters").mean != results["base"]["letters"]


def test_eval_needs_no_teacher(tmp_path, scored):
    run(["gkd", *scored(lmbda=0)])
    during = read_run(tmp_path / "out").score("student", "letters").mean
    run(["eval", *scored(teacher=None)])
    results = json.loads((tmp_path / "out/eval.json").read_text())
    assert "teacher" not in results and results["student"]["letters"] == during


@pytest.mark.parametrize("command", ["inspect", "gkd"])
def test_the_best_metric_is_checked_before_the_first_step(tmp_path, scored, command):
    with pytest.raises(ValueError, match="Did you mean `sample_letters`"):
        run([command, *scored(metric_for_best_model="letters")])
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.slow
@needs_deepspeed
def test_two_ranks_score_every_row_once(tmp_path, scored):
    (tmp_path / "asked.jsonl").write_text("".join(f'{{"question": "{"cat " * n}dog"}}\n' for n in range(5)))
    options = {"eval_dataset_name": tmp_path / "asked.jsonl", "per_device_eval_batch_size": 2, "lmbda": 0}
    assert_succeeded(accelerate("zero3", 2, "--mixed_precision", "no", "-m", "gkd_plus", "gkd", *scored(**options)))
    run(["gkd", *scored(**options, output_dir=tmp_path / "alone")])
    several, alone = (read_run(tmp_path / name).columns for name in ("out", "alone"))
    for role in (0, 2):  # The base and the teacher.
        assert several[role].values("letters") == alone[role].values("letters")
        assert [row["reference"] for row in several[role].rows] == [row["reference"] for row in alone[role].rows]
    assert [len(column.rows) for column in several] == [5, 5, 5]


def test_another_students_samples_do_not_replace_the_runs(zoo, tmp_path, scored, capsys):
    run(["gkd", *scored(lmbda=0, max_new_tokens=3)])
    run(["eval", *scored()])
    own, results = read_run(tmp_path / "out"), (tmp_path / "out/eval.json").read_text()
    run(["eval", "--student", str(zoo / "tied"), *scored()])
    assert read_run(tmp_path / "out") == own and str(zoo / "tied") in capsys.readouterr().out
    other = read_run(tmp_path / "out/other_students/tied").score("student", "letters")
    assert json.loads((tmp_path / "out/other_students/tied/eval.json").read_text())["student"]["letters"] == other.mean
    assert (tmp_path / "out/eval.json").read_text() == results
    run(["eval", "--student", str(shutil.copytree(zoo / "student", tmp_path / "tied")), *scored()])
    assert read_run(tmp_path / "out/other_students/tied").score("student", "letters") == other
    assert (tmp_path / "out/other_students/tied-2/eval.json").exists()


def test_a_resume_sets_aside_what_eval_measured(tmp_path, scored):
    run(["gkd", *scored(lmbda=0, save_steps=2)])
    run(["eval", *scored()])
    run(["gkd", *scored(lmbda=0, max_steps=3, resume_from_checkpoint=True)])
    assert {path.name for path in tmp_path.glob("out/earlier/1/samples/*")} == {"base-0.json", "student-0.json"}
    assert [column.step for column in read_run(tmp_path / "out").columns] == [0, 3, None]


def test_a_recipe_for_another_job_gets_a_hint(flags):
    with pytest.raises(ValueError, match="--job seq2seq"):
        run(["inspect", *flags("t5", "t5_teacher", max_target_length=8)])


def test_eval_compares_a_student_that_taught_itself_with_its_base(tmp_path, flags):
    rows = [{"question": "cat", "answer": "dog", "teacher_id": "me"}] * 4
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "held_out.jsonl").write_text(json.dumps(rows[0] | {"question": "bird"}))
    options = {"teacher": None, "eval_dataset_name": tmp_path / "held_out.jsonl", "max_new_tokens": 4, "bf16": False}
    options |= {"teacher_system_prompt": "the river", "learning_rate": 0.01}
    run(["gkd", *flags(teacher_model_kind="ema", **options)])
    found = []
    for kind in ("ema", '{"me": "ema"}'):
        run(["eval", *flags(teacher_model_kind=kind, **options)])
        found.append(json.loads((tmp_path / "out/eval.json").read_text())["student"]["divergence"])
    assert found[0] == pytest.approx(found[1], rel=1e-4)


def test_an_empty_flag_unsets_the_teacher(tmp_path, flags):
    run(["sft", *flags(teacher=None), "--teacher_model_name_or_path="])
    assert read_run(tmp_path / "out").models["teacher"] is None


def test_eval_names_a_missing_student_before_it_scores_the_base(tmp_path, scored):
    with pytest.raises((OSError, ValueError), match="absent"):
        run(["eval", "--student", str(tmp_path / "absent"), *scored()])
    assert not list(tmp_path.glob("out/**/*.json"))


def test_eval_says_that_it_scored_quantized_models(zoo, tmp_path, scored):
    pytest.importorskip("bitsandbytes")
    run(["eval", "--student", str(zoo / "student"), *scored(teacher=None, load_in_4bit=True)])
    assert json.loads((tmp_path / "out/eval.json").read_text())["quantization"]["load_in_4bit"]
