import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from gkd_plus import AlignmentCollator, Seq2SeqGKDConfig, Seq2SeqGKDTrainer
from gkd_plus.cli.main import run
from tests import reference, tiny
from tests.server import serving
from tests.tiny import chat, logged, weights

SYSTEM = {"role": "system", "content": "the river"}
PROMPT = {"teacher_system_prompt": "sings {red}", "use_privileged_context": True, "privileged_context_column": "Hint"}
ROWS = [
    {"messages": chat("cat {prompt}", "dog runs"), "hint": "blue {prompt} bird"},
    {"messages": [SYSTEM, *chat("a tree", "green", "near", "red cat sleeps")], "hint": "over"},
]
SEEN = [
    [SYSTEM | {"content": "sings {red}"}, *chat("cat {prompt}\n\nblue {prompt} bird", "dog runs")],
    [SYSTEM | {"content": "sings {red}\n\nthe river"}, *chat("a tree", "green", "near\n\nover", "red cat sleeps")],
]


def at_targets(model, batch):
    return model(batch["input_ids"]).logits[:, :-1][batch["labels"][:, 1:] != -100]


@pytest.mark.parametrize("on_policy", [False, True])
@pytest.mark.parametrize("served", [False, True])
def test_the_teacher_alone_sees_its_prompt(zoo, tmp_path, on_policy, served, caplog):
    with serving(zoo / "teacher", "pooling") as server:
        options = PROMPT | {"teacher_model_server_url": server.url if served else None, "temperature": 0.0}
        trainer = tiny.gkd(zoo, tmp_path, data=Dataset.from_list(ROWS), lmbda=float(on_policy), **options)
        trainer.train()
    student, teacher = (AutoModelForCausalLM.from_pretrained(zoo / name) for name in ("student", "teacher"))
    collate, values = AlignmentCollator(tiny.tokenizer()), []
    for row, seen in zip(ROWS, SEEN, strict=True):
        batches = [collate([{"messages": turns}]) for turns in (row["messages"], seen)]
        if on_policy:
            prompt = batches[0]["prompts"]
            answer = student.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :].tolist()
            batches = [collate.from_completions(batch["prompts"].tolist(), [answer]) for batch in batches]
        values.append(reference.divergences(at_targets(student, batches[0]), at_targets(teacher, batches[1])))
    assert logged(trainer, "loss") == [pytest.approx(torch.cat(values).mean().item(), rel=1e-4)]
    assert "Not shown" not in caplog.text


def seen_rows(trainer):
    rows = trainer.row_reader()(list(trainer.train_dataset))
    return [(row, trainer.distillation_step.teacher.prompt.seen(row)) for row in rows]


def targets(row):
    return [row.labels[i] for i in row.supervised]


def test_the_teachers_budget_is_its_own(zoo, tmp_path, caplog):
    long = [{"messages": chat("a", "cat " * 9, "dog " * 9, "red", "bird", "tree " * 40), "hint": "river " * 60}]
    ((row, seen),) = seen_rows(tiny.gkd(zoo, tmp_path, data=long, max_length=48, **PROMPT))
    assert len(row.input_ids) == 48 and targets(seen) == targets(row) and "teacher's own prompt" not in caplog.text
    assert tiny.tokenizer().decode(seen.input_ids).count("river") == 60
    short = [{"question": "cat", "answer": "dog", "hint": "river " * 60}]
    ((row, seen),) = seen_rows(tiny.gkd(zoo, tmp_path, data=short, teacher_max_length=64, **PROMPT))
    assert len(seen.input_ids) <= 64 and targets(seen) == targets(row)
    assert "The teacher's own prompt is cut in 1 rows" in caplog.text


@pytest.mark.parametrize("seq_kd", [False, True])
def test_the_cache_knows_about_the_prompt(zoo, tmp_path, seq_kd, capsys):
    Dataset.from_list(ROWS).to_json(tmp_path / "rows.jsonl")
    options = PROMPT | {"seq_kd": seq_kd, "temperature": 0.0, "max_new_tokens": 6, "lmbda": 0}
    recipe = {"model_name_or_path": zoo / "student", "teacher_model_name_or_path": zoo / "tied_teacher"}
    recipe |= {"dataset_name": tmp_path / "rows.jsonl", "teacher_cache_dir": tmp_path / "cache"}
    for command in ("cache", "inspect"):
        run([command, *(f"--{key}={value}" for key, value in (recipe | options).items())])
    assert "As the teacher sees it:\n<|im_start|>system\nsings {red}" in capsys.readouterr().out

    def trained(**more):
        trainer = tiny.gkd(zoo, tmp_path, teacher="tied_teacher", data=ROWS, **options | more)
        trainer.train()
        return weights(trainer.model)

    assert_close(trained(teacher_cache_dir=str(tmp_path / "cache")), trained())
    with pytest.raises(ValueError, match="stale.*the teacher's own prompt"):
        trained(teacher_cache_dir=str(tmp_path / "cache"), teacher_system_prompt="another")


def test_an_encoder_decoder_teacher_gets_it_in_its_source(zoo, tmp_path):
    options = PROMPT | {"lmbda": 0.0, "teacher_prompt_template": "{privileged_context}: {prompt}"}
    args = Seq2SeqGKDConfig(str(tmp_path), **tiny.SGD | options)
    rows = [{"prompt": "cat", "completion": "dog runs", "hint": "blue"}]
    trainer = Seq2SeqGKDTrainer(str(zoo / "t5"), args, train_dataset=rows, teacher_model=str(zoo / "t5_teacher"))
    trainer.train()
    logits = []
    for name, source in (("t5", "cat"), ("t5_teacher", "sings {red}\n\nblue: cat")):
        batch = trainer.processing_class(source, text_target="dog runs", return_tensors="pt")
        logits.append(AutoModelForSeq2SeqLM.from_pretrained(zoo / name)(**batch).logits)
    assert logged(trainer, "loss") == [pytest.approx(reference.loss(*logits).item(), rel=1e-4)]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([*ROWS, ROWS[0] | {"hint": " "}], {}, "row 2 of the train set: its `Hint` is missing or blank"),
        ([{"text": "a cat sings", "hint": "red"}], {}, "needs a row with turns"),
        (
            [{"instruction": "cat", "context": "red", "response": "dog"}],
            {"privileged_context_column": "context"},
            "prompt too",
        ),
        (ROWS, {"teacher_max_length": 12}, "beyond its budget"),
        (ROWS, {"teacher_prompt_template": "{prompt}"}, "must hold"),
        (ROWS, {"teacher_prompt_template": "{prompt.upper} {privileged_context}"}, "must hold"),
        (ROWS, {"use_privileged_context": False}, "`privileged_context_column` has no effect"),
        (ROWS, {"trainer": {"formatting_func": str}}, "`formatting_func` hides"),
    ],
)
def test_what_cannot_be_prompted_is_refused_before_training(zoo, tmp_path, rows, options, message):
    with pytest.raises(ValueError, match=message):
        tiny.gkd(zoo, tmp_path, data=rows, **PROMPT | options)


def test_a_servers_length_bounds_evaluation_and_a_cache_that_it_filled(zoo, tmp_path):
    rows = [{"question": "cat", "answer": "dog", "hint": "river " * 150}]
    Dataset.from_list(rows).to_json(tmp_path / "rows.jsonl")
    recipe = PROMPT | {"model_name_or_path": zoo / "student", "teacher_model_name_or_path": zoo / "teacher", "lmbda": 0}
    recipe |= {"dataset_name": tmp_path / "rows.jsonl", "teacher_cache_dir": tmp_path / "cache"}
    cut = PROMPT | {"teacher_max_length": 100}
    recipe |= cut
    with serving(zoo / "teacher", "pooling", context=100) as server:
        with pytest.raises(ValueError, match="teacher has no room"):
            tiny.gkd(zoo, tmp_path, data=rows, teacher_model_server_url=server.url, **PROMPT)
        run(["cache", *(f"--{key}={x}" for key, x in recipe.items()), f"--teacher_model_server_url={server.url}"])
        live = tiny.gkd(zoo, tmp_path, data=rows, teacher_model_server_url=server.url, **cut)
        assert live.evaluate([rows[0] | {"answer": None}])["eval_loss"] > 0
        expected = live.train().training_loss
    cached = tiny.gkd(zoo, tmp_path, data=rows, teacher_cache_dir=str(tmp_path / "cache"), **cut)
    assert cached.train().training_loss == pytest.approx(expected, rel=1e-4)


def test_a_resume_refuses_a_changed_context(zoo, tmp_path):
    tiny.gkd(zoo, tmp_path, data=ROWS, save_strategy="steps", save_steps=1, **PROMPT).train()
    with pytest.raises(ValueError, match="the checksum of the column `hint` was"):
        tiny.gkd(zoo, tmp_path, data=[row | {"hint": "red"} for row in ROWS], max_steps=2, **PROMPT).train(True)
