"""A score is of rows that were never trained on, and of the model that it names."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gkd_plus.cli.main import run
from gkd_plus.cli.recipes.recipe import parse_recipe
from gkd_plus.data.formats import read_example
from gkd_plus.data.held_out import chosen, key_of, prompt_key
from gkd_plus.report.results import read_run
from gkd_plus.report.stored import read_samples
from tests import tiny


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, numbers, answers=1):
    rows = [{"question": f"cat {n}", "answer": f"dog {each}"} for n in numbers for each in range(answers)]
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(map(json.dumps, rows)))


def asked(rows):
    return {read_example(row).question for row in rows}


def test_a_prompt_has_one_key_in_every_format_and_with_any_answer():
    same = [
        {"question": "a  cat", "answer": "b"},
        {"Instruction": "a cat\n", "output": "c"},
        {"prompt": "a cat", "completion": "d"},
        {"messages": tiny.chat("a cat", "e")},
        {"prompt": tiny.chat("a cat")},
    ]
    others = [{"question": "a cat", "system": "b"}, {"messages": tiny.chat("a cat", "b", "c")}, {"question": "a dog"}]
    others += [{"question": "a cat", "image": f"data:;base64,{each}"} for each in ("AAAA", "BBBB")]
    assert len({prompt_key(row, None) for row in same}) == 1
    assert len({prompt_key(row, None) for row in same + others}) == 1 + len(others)


@settings(derandomize=True, deadline=None)
@given(st.integers(200, 400), st.integers(0, 400), st.floats(0.05, 0.5))
def test_a_share_holds_out_the_same_prompts_of_a_file_that_grows(count, more, share):
    before, after = ({key_of(number) for number in range(size)} for size in (count, count + more))
    assert chosen(after, share) & before == chosen(before, share)
    assert len(chosen(after, share)) / len(after) == pytest.approx(share, abs=0.1)


@pytest.mark.parametrize("job", ["gkd", "distillation", "sft", "seq2seq", "embedding"])
@pytest.mark.parametrize(
    "flags",
    [
        ["--dataset_name=data/all.jsonl", "--test_split_size=0.3"],
        ["--dataset_name=data/all.jsonl", "--test_split_size=5"],
        ["--dataset_name=data", "--eval_dataset_name=data/some.jsonl"],
        ["--dataset_name=data/all.jsonl", "--eval_dataset_name=data/some.jsonl", "--dataset_streaming"],
        ["--dataset_name=parts"],
    ],
)
def test_no_job_trains_on_a_prompt_that_it_holds_out(job, flags):
    write("data/all.jsonl", range(20), answers=4), write("data/some.jsonl", range(5))
    write("parts/train.jsonl", range(20)), write("parts/test.jsonl", range(15, 20))
    train, held_out = map(asked, parse_recipe(job, [*flags, "--output_dir=out"]).datasets())
    assert train and held_out and not train & held_out and len(train | held_out) == 20


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--eval_dataset_name=a.jsonl"], "Every training prompt"),
        (["--eval_dataset_name=a.jsonl", "--test_split_size=2"], "Keep one"),
    ],
)
def test_a_recipe_that_can_give_no_true_score_is_refused(flags, message):
    write("a.jsonl", range(9))
    with pytest.raises(ValueError, match=message):
        parse_recipe("gkd", ["--dataset_name=a.jsonl", *flags]).datasets()


def test_eval_scores_only_what_the_run_held_out_whatever_has_changed_since(zoo):
    flags = [f"--model_name_or_path={zoo / 'student'}", f"--teacher_model_name_or_path={zoo / 'teacher'}"]
    flags += ["--dataset_name=a.jsonl", "--output_dir=out", "--max_steps=1", "--max_new_tokens=2", "--lmbda=0"]
    write("a.jsonl", range(12))
    run(["gkd", *flags, "--test_split_size=3", "--eval_metrics=token_f1"])
    held_out = {row["question"] for row in read_run(Path("out")).columns[0].rows}
    write("a.jsonl", range(40)), write("b.jsonl", range(12))
    for changed in ("--test_split_size=0.9", "--eval_dataset_name=b.jsonl"):
        run(["eval", *flags, changed])
        for column in read_run(Path("out"), afterwards=True).columns:
            assert {row["question"] for row in column.rows} == held_out and len(held_out) == 3


@pytest.mark.parametrize("answered", [0, 2, 6])
def test_one_model_scores_alike_as_student_and_teacher_and_a_mean_says_its_rows(zoo, tmp_path, answered):
    rows = [{"question": q, "answer": a if i < answered else None} for i, (q, a) in enumerate(tiny.pairs(6, seed=1))]
    trainer = tiny.gkd(zoo, tmp_path, teacher="student", eval_metrics=["token_f1"], trainer={"eval_dataset": rows})
    student, teacher = trainer.evaluate(), trainer.teachers_sample_metrics()
    assert student["eval_sample_token_f1"] == teacher["token_f1"]
    assert len({str([row["reference"] for row in each["rows"]]) for each in read_samples(tmp_path)}) == 1
    assert student.get("eval_sample_token_f1_rows") == (2 if answered == 2 else None)
    assert ("2 of 6 rows" in str(read_run(tmp_path, []).score("base", "token_f1"))) == (answered == 2)


@pytest.mark.parametrize(("length", "longest"), [(128, 178), (20, 20)])
def test_a_sample_has_room_for_the_answer_unless_its_length_was_set(zoo, tmp_path, caplog, length, longest):
    rows = [{"question": "cat", "answer": "cat" + " cat" * 139}]
    trainer = tiny.gkd(zoo, tmp_path, eval_generate=True, max_new_tokens=length, trainer={"eval_dataset": rows})
    trainer.generation_config.eos_token_id = None
    assert trainer.evaluate()["eval_sample_length"] == longest
    assert ("Raise `max_new_tokens`" in caplog.text) == (length == 20)


def test_no_conversation_trains_on_a_held_out_prompt_in_an_earlier_turn():
    rows = [{"messages": tiny.chat(f"cat {n}", "dog", "bird", "tree")[:turns]} for n in range(20) for turns in (2, 4)]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    splits = parse_recipe("gkd", ["--dataset_name=a.jsonl", "--test_split_size=0.3"]).datasets()
    train, held_out = ([read_example(row).messages for row in each] for each in splits)
    assert any(len(turns) == 2 for turns in held_out)
    assert train and not any(turns == other[: len(turns)] for turns in held_out for other in train)


def test_eval_scores_no_row_and_no_model_under_a_false_name(zoo):
    shutil.copytree(zoo / "student", "out"), write("a.jsonl", range(8)), write("b.jsonl", range(8, 10))
    flags = [
        "--model_name_or_path=out",
        "--output_dir=out",
        "--dataset_name=a.jsonl",
        "--max_steps=1",
        "--max_new_tokens=2",
    ]
    run(["sft", *flags])
    with pytest.raises(ValueError, match="no record of held-out prompts"):
        run(["eval", "--job=sft", *flags, "--test_split_size=3"])
    run(["eval", "--job=sft", *flags, "--eval_dataset_name=b.jsonl"])
    assert set(json.loads(Path("out/eval.json").read_text())) == {"format_version", "student"}
