"""A recipe's stages: what each starts from and trains on, and where a second run goes on."""

import json
from pathlib import Path

import pytest
import yaml
from datasets import Dataset
from safetensors.torch import load_file
from torch.testing import assert_close

from gkd_plus.cli import staged
from gkd_plus.cli.main import run
from gkd_plus.cli.recipes.parser import recipe_and_flags
from gkd_plus.cli.recipes.stages import read_stages
from gkd_plus.data.formats import TEACHERS_ANSWER
from gkd_plus.report.results import read_run
from gkd_plus.trainers.bridge.training import Bridge
from tests import tiny
from tests.ranks.launch import accelerate, assert_succeeded, needs_deepspeed

LORA = {"use_peft": True, "lora_r": 2}
THREE = [{"job": "generate", "keep_unfinished": True}, {"job": "sft", "learning_rate": 0.01}, {"lmbda": 1.0}]


@pytest.fixture
def recipe(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"asked": f"{q} {i}", "said": a} for i, (q, a) in enumerate(tiny.pairs(12))]
    Dataset.from_list(rows).to_json("rows.jsonl")
    shared = {"model_name_or_path": str(zoo / "student"), "teacher_model_name_or_path": str(zoo / "teacher")}
    shared |= {"dataset_name": str(tmp_path / "rows.jsonl"), "output_dir": str(tmp_path / "out"), "use_cpu": True}
    shared |= {"dataset_columns": {"question": "asked", "answer": "said"}, "test_split_size": 4, "bf16": False}
    shared |= {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.003, "max_new_tokens": 4}
    shared |= {"eval_metrics": ["token_f1"], "report_to": "none", "micro_batch_tokens": 64}

    def write(stages, **options):
        given = shared | options | ({"stages": stages} if stages is not None else {})
        Path("recipe.yaml").write_text(yaml.safe_dump({name: x for name, x in given.items() if x is not None}))
        return ["--config", str(tmp_path / "recipe.yaml")]

    return write


@pytest.fixture
def begun(monkeypatch):
    """Each training that begins: its recipe, and the checkpoint that it resumes."""
    seen, train = [], staged.train_and_save

    def watched(recipe, *args, **kwargs):
        seen.append((recipe, recipe.checkpoint()))
        train(recipe, *args, **kwargs)

    monkeypatch.setattr(staged, "train_and_save", watched)
    return seen


def weights(folder):
    return load_file(next(Path(folder).glob("*model.safetensors")))


def test_the_teacher_answers_only_training_rows_and_the_verdict_is_against_the_first_student(zoo, recipe, monkeypatch):
    flags, trained_on = recipe(THREE), []
    monkeypatch.setattr("trl.SFTTrainer.get_train_dataloader", spy_on_rows(trained_on))
    run(["gkd", *flags])
    written = [
        json.loads(line) for line in next(Path("out/stages/1-generate").glob("*.jsonl")).read_text().splitlines()
    ]
    base, student, teacher = read_run(Path("out")).columns
    assert written and {row["asked"] for row in written}.isdisjoint(row["question"] for row in student.rows)
    for row, ids in zip(written, trained_on[0], strict=True):
        assert tiny.tokenizer().decode(ids).rstrip() == f"{row[TEACHERS_ANSWER]['content']}<|im_end|>"
    run(["eval", *recipe(None, output_dir="alone"), "--student", str(zoo / "student")])
    assert base.rows == read_run(Path("alone")).column("base").rows != student.rows
    run(["eval", *recipe(THREE)])
    assert read_run(Path("out"), afterwards=True).column("base").rows == base.rows


def spy_on_rows(seen):
    from transformers import Trainer

    def loader(trainer):
        seen.append([[label for label in row["labels"] if label >= 0] for row in trainer.train_dataset])
        return Trainer.get_train_dataloader(trainer)

    return loader


@pytest.mark.parametrize(
    ("first", "second", "inside"),
    [({}, {}, ""), (LORA, LORA, ""), (LORA, {}, "merged"), ({}, LORA, ""), (LORA, LORA | {"lora_r": 4}, "merged")],
)
def test_two_stages_are_two_commands(recipe, first, second, inside):
    plain = {"lmbda": 0.0, "eval_metrics": None}
    run(["gkd", *recipe([first, second | {"beta": 0.0}], **plain)])
    run(["gkd", *recipe(None, **plain | first, output_dir="one", save_merged_model=bool(inside))])
    run(["gkd", *recipe(None, **plain | second, output_dir="two", model_name_or_path=f"one/{inside}", beta=0.0)])
    assert_close(weights("out"), weights("two"))


def test_a_second_run_goes_on_in_the_unfinished_stage_and_a_change_reruns_what_follows_it(recipe, begun, monkeypatch):
    stages, options = [{}, {"max_steps": 4}, {}], {"lmbda": 0.0, "eval_metrics": None, "save_steps": 1}
    run(["gkd", *recipe(stages, **options, output_dir="whole")])
    prepare = Bridge.get_batch_samples

    def fails(self, *args):
        if self.state.global_step == 3:
            raise OSError("The disk has gone.")
        return prepare(self, *args)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk"):
        patch.setattr(Bridge, "get_batch_samples", fails)
        run(["gkd", *recipe(stages, **options)])

    def rerun():
        begun.clear()
        run(["gkd", *recipe(stages, **options)])
        return [(Path(each.args.output_dir).name, checkpoint and checkpoint.name) for each, checkpoint in begun]

    assert rerun() == [("2-gkd", "checkpoint-3"), ("out", None)]
    assert_close(weights("out"), weights("whole"))
    assert rerun() == []
    stages[1]["learning_rate"] = 0.1
    assert rerun() == [("2-gkd", None), ("out", None)]
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace('"said":"', '"said":"a '))
    assert len(rerun()) == 3


def test_no_stage_trains_or_chooses_on_the_rows_of_the_verdict(recipe, begun):
    other = {"test_split_size": 2, "load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1}
    run(["gkd", *recipe([other | {"save_steps": 1}, {"test_split_size": 6}], lmbda=0.0)])
    scored = {row["question"] for row in read_run(Path("out")).column("student").rows}
    for each, _ in begun:
        assert len(scored) == 3 and not any(
            asked in str(each.rows.train[:]) + str(each.rows.watched[:]) for asked in scored
        )


def test_a_stage_fills_its_own_cache_and_flags_reach_every_stage(recipe, begun):
    run(["gkd", *recipe([{"teacher_cache_dir": "cache", "max_steps": 3}, "sft"], lmbda=0.0), "--max_steps", "1"])
    assert Path("cache/manifest.json").exists() and [each.args.max_steps for each, _ in begun] == [1, 1]
    assert begun[1][0].args.teacher_model_name_or_path is None


@pytest.mark.parametrize("command", ["gkd", "inspect"])
@pytest.mark.parametrize(
    ("stages", "options", "message"),
    [
        (["sft", "gdk"], {}, "Stage 2 has the job 'gdk'. Did you mean `gkd`"),
        (["sft", {"lamda": 1}], {}, r"Stage 2 \(gkd\): Unknown option `lamda`. Did you mean `lmbda`"),
        (["sft", {"lmbda": 2}], {}, "Stage 2.*lmbda must be"),
        ([{"job": "generate", "temprature": 0}, "sft"], {}, "Stage 1.*Did you mean `temperature`"),
        (["sft", "generate"], {}, "Add one that trains"),
        (["sft", "sft"], {"lmbda": 1}, "Unknown option `lmbda`"),
        (["sft", {"output_dir": "x"}], {}, "for the whole recipe"),
        ("sft", {}, "must be a list"),
        (["generate", "sft"], {"model_name_or_path": "./missing"}, "missing"),
        (["sft", {"eval_group_by": "teem"}], {}, "Stage 2.*no row fills"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(recipe, monkeypatch, command, stages, options, message):
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", None)
    with pytest.raises((ValueError, OSError), match=message):
        run([command, *recipe(stages, **options)])


@needs_deepspeed
@pytest.mark.slow
def test_stages_on_sharded_ranks_give_the_student_of_one_process(recipe):
    stages, options = (
        [{"ce_weight": 1.0}, {"beta": 0.0, "teacher_cache_dir": str(Path("cache").resolve())}],
        {"optim": "sgd", "learning_rate": 0.1, "lmbda": 0.0},
    )
    run(["gkd", *recipe(stages, **options, output_dir="alone", per_device_train_batch_size=4)])
    launch = "--mixed_precision", "no", "-m", "gkd_plus", "gkd"
    assert_succeeded(accelerate("zero3", 2, *launch, *recipe(stages, **options)))
    assert_close(weights("out"), weights("alone"), atol=1e-5, rtol=1e-4)
    assert [column.role for column in read_run(Path("out")).columns] == ["base", "student", "teacher"]


def test_a_flag_overrides_a_generate_stage_and_removes_nothing_from_it(recipe):
    stage = {"job": "generate", "num_generations": 4, "system_prompt": "old"}
    flags = "--num_generations", "2", "--teacher_system_prompt", "new"
    first, last = read_stages("gkd", *recipe_and_flags([*recipe([stage, {"lmbda": 1}]), *flags]))
    assert (first.options["num_generations"], first.options["system_prompt"]) == (4, "new")
    assert last.options["num_generations"] == 2
