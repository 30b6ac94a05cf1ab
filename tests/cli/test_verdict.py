"""An evaluation that can say no: groups, bounds, and rows that chose no checkpoint."""

import csv
import json
import random
import statistics
from pathlib import Path

import pytest

from gkd_plus.cli.main import run
from gkd_plus.cli.recipes.recipe import parse_recipe
from gkd_plus.data.held_out import by_group, chosen, covering, key_of
from gkd_plus.report.results import read_run
from tests import tiny

TEAMS = ["billing"] * 30 + ["<b>legal"] * 2 + ["alone"]
BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}


def size(completions, question):
    return [len(each) for each in question]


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
        ({"eval_metrics": None}, "no effect without `eval_metrics`"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(zoo, tickets, monkeypatch, command, options, message):
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", None)
    with pytest.raises(ValueError, match=message):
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
    assert len(resumed.datasets()[1]) == len(chose) and len(resumed.verdict_rows) == len(scored)
