"""An evaluation that can say no: groups, bounds, and rows that chose no checkpoint."""

import csv
import json
import random
import statistics
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from gkd_plus.cli.main import run
from gkd_plus.cli.recipes.recipe import parse_recipe
from gkd_plus.data.held_out import by_group, chosen, covering, key_of
from gkd_plus.report.results import read_run
from tests import tiny

TEAMS = ["billing"] * 30 + ["<b>legal"] * 2 + ["alone"]
BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}


def size(prompts):
    return [len(each) for each in prompts]


@pytest.fixture
def tickets(flags, tmp_path):
    with (tmp_path / "tickets.csv").open("w", newline="") as file:
        rows = [(f"{q} {i}", team, team) for i, ((q, _), team) in enumerate(zip(tiny.pairs(33), TEAMS, strict=True))]
        csv.writer(file, delimiter=";").writerows([("Question", "Answer", "Team"), *rows])
    shared = {"dataset_name": tmp_path / "tickets.csv", "test_split_size": 6, "eval_group_by": "team", "lmbda": 0}
    shared |= {"eval_metrics": f"{__name__}:size", "max_new_tokens": 3, "bf16": False}
    return lambda **options: flags(**shared | options)


def questions(rows):
    return {row["question"] for row in rows}


def test_a_split_keeps_its_prompts_and_adds_one_of_each_group_that_can_spare_it():
    for seed in range(200):
        rng = random.Random(seed)
        keys = [key_of(rng.randrange(40)) for _ in range(60)]
        groups = by_group(keys, [str(int(key, 16) % 97 // 8) for key in keys])
        plain = chosen(keys, 0.1)
        held = covering(plain, groups)
        missed = [prompts for prompts in groups.values() if plain.isdisjoint(prompts)]
        assert held >= plain and len(held - plain) == sum(len(prompts) > 1 for prompts in missed)
        assert all(len(held.intersection(prompts)) == (len(prompts) > 1) for prompts in missed)


@pytest.mark.parametrize("job", ["gkd", "sft"])
def test_each_group_gets_its_score_and_one_that_cannot_is_named(tickets, tmp_path, caplog, job):
    options = tickets(lmbda=None if job == "sft" else 0)
    run([job, *options])
    assert "no score says anything of them: 'alone'" in caplog.text
    run(["eval", f"--job={job}", *options])
    rows, results = read_run(tmp_path / "out").column("student").rows, Path(tmp_path / "out/eval.json").read_text()
    for team in ("billing", "<b>legal"):
        expected = statistics.fmean(len(row["question"]) for row in rows if row["reference"] == team)
        assert json.loads(results)["student"][f"size/{team}"] == expected
    run(["report", str(tmp_path / "out")])
    page = (tmp_path / "out/report.html").read_text()
    assert "<th>&lt;b&gt;legal</th>" in page and "<b>legal" not in page and "sample_size/" not in page


def test_eval_fails_if_a_bound_is_missed(tickets, capsys):
    run(["gkd", *tickets(require='{"size/*": 1000}')])
    assert "size/billing is" in capsys.readouterr().out
    run(["eval", *tickets(require='{"size": 1, "size/*": 1, "macro_f1": 0}')])
    assert "meets `require`" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="misses.*\n  size/<b>legal is .* must be 1000.$"):
        run(["eval", *tickets(require='{"size": 1, "size/<b>legal": 1000}')])


@pytest.mark.parametrize("command", ["gkd", "inspect", "eval"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_group_by": "teem"}, "no row fills such a column.*Team"),
        ({"require": '{"sizes": 1}'}, "Did you mean `size`"),
        ({"require": '{"size/alone": 1}'}, "does not measure"),
        ({"require": '{"size": "high"}'}, "Give a number for each"),
        ({"eval_datasets": '{"hard": "./missing.jsonl"}'}, "no data at"),
        ({"eval_datasets": '{"../up": "a.jsonl"}'}, "cannot be named"),
        ({"forgetting_check": "./missing.jsonl"}, "no data at"),
        ({"eval_metrics": None}, "no effect without `eval_metrics`"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(zoo, tickets, monkeypatch, command, options, message):
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", None)
    with pytest.raises((ValueError, OSError), match=message):
        run([command, *tickets(**options), *[f"--student={zoo / 'tied'}"] * (command == "eval")])


def test_the_verdict_is_of_rows_that_chose_no_checkpoint(tickets, tmp_path):
    options = tickets(**BEST, metric_for_best_model="sample_size/billing")
    run(["gkd", *options])
    chose = questions(json.loads((tmp_path / "out/samples/eval-1.json").read_text())["rows"])
    columns = read_run(tmp_path / "out").columns
    scored = questions(columns[1].rows)
    assert [column.role for column in columns] == ["base", "student", "teacher"]
    assert chose.isdisjoint(scored) and len(chose) == 3 and "<b>legal" in columns[1].groups
    run(["eval", *tickets()])
    assert questions(read_run(tmp_path / "out", afterwards=True).column("student").rows) == scored
    resumed = parse_recipe("gkd", [*options, "--resume_from_checkpoint=true"])
    assert len(resumed.datasets()[1]) == len(chose) and len(resumed.rows.verdict) == len(scored)


def test_further_sets_are_scored_side_by_side_and_never_trained_on(tickets, tmp_path):
    known = next(row for row in parse_recipe("gkd", tickets()).datasets()[0])
    asked = {"long": ["a tree " * 9, json.loads(known["__row__"])["Question"]], "short": ["a"]}
    for name, each in asked.items():
        Dataset.from_list([{"question": text, "answer": "x"} for text in each]).to_json(tmp_path / f"{name}.jsonl")
    options = tickets(eval_datasets=json.dumps({name: str(tmp_path / f"{name}.jsonl") for name in asked}))
    assert known not in list(parse_recipe("gkd", options).datasets()[0])
    run(["gkd", *options])
    run(["report", str(tmp_path / "out")])
    assert "<th>short</th><td>1</td><td>1.00" in (tmp_path / "out/report.html").read_text()
    with pytest.raises(SystemExit, match="asks:\n  short.size is 1, and must be 2.$"):
        run(["eval", *options, '--require={"long.size": 2, "short.size": 2}'])
    results = json.loads((tmp_path / "out/eval.json").read_text())
    assert {results[role]["long.size"] for role in ("base", "student", "teacher")} == {len("".join(asked["long"])) / 2}


def test_a_set_that_is_named_only_afterwards_loses_the_prompts_that_were_trained_on(tickets, tmp_path):
    run(["gkd", *tickets()])
    run(["eval", *tickets(eval_datasets=json.dumps({"all": str(tmp_path / "tickets.csv")}))])
    found = read_run(tmp_path / "out", afterwards=True)
    assert questions(found.sets["all"].columns[0].rows) == questions(found.columns[0].rows)


@pytest.mark.parametrize(
    "options", [{"learning_rate": 0}, {"learning_rate": 0.05}, {"learning_rate": 0.05, "use_peft": True}]
)
def test_forgetting_is_the_students_divergence_from_its_base_outside_the_task(zoo, tickets, tmp_path, capsys, options):
    columns = '{"fixed_instruction": "Which team?"}'
    run(["gkd", *tickets(forgetting_check=True, dataset_columns=columns, save_merged_model=True, **options)])
    assert "On 32 prompts outside the task" in capsys.readouterr().out
    saved = tmp_path / "out" / ("merged" if "use_peft" in options else "")
    student, base = map(AutoModelForCausalLM.from_pretrained, (saved, zoo / "student"))
    for row in read_run(tmp_path / "out").forgetting.rows[:3]:
        ids = tiny.tokenizer()(row["prompt"], return_tensors="pt")["input_ids"]
        whole = student.generate(ids, max_new_tokens=3, do_sample=False)
        log_q, log_p = (model(whole).logits[0, ids.shape[1] - 1 : -1].log_softmax(-1) for model in (student, base))
        expected = (log_q.exp() * (log_q - log_p)).sum(-1).mean().item()
        assert row["scores"]["divergence"] == pytest.approx(expected, abs=1e-4) and "team" not in row["prompt"]
        assert (expected > 1e-4) == bool(options["learning_rate"])


@pytest.mark.parametrize("options", [{}, {"distillation_mode": "topk_logits"}])
def test_a_failure_shows_the_token_that_the_teacher_preferred(zoo, tickets, tmp_path, capsys, options):
    run(["gkd", *tickets(eval_metrics="label_match", **options)])
    teacher, tokenizer = AutoModelForCausalLM.from_pretrained(zoo / "teacher"), tiny.tokenizer()
    for row in read_run(tmp_path / "out").column("student").rows:
        with torch.no_grad():
            preferred = (
                teacher(tokenizer(row["prompt"], return_tensors="pt")["input_ids"]).logits[0, -1, : tiny.VOCAB].argmax()
            )
        assert row["departure"]["before"] or row["departure"]["preferred"] == tokenizer.decode([preferred])
    assert f"The teacher has {teacher.num_parameters():,} parameters and wrote" in capsys.readouterr().out
    run(["report", str(tmp_path / "out")])
    assert "where the teacher preferred" in (tmp_path / "out/report.html").read_text()
