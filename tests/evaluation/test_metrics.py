import json

import pytest
from datasets import Dataset

from gkd_plus.metrics.functions import OwnMetric, Sample
from gkd_plus.metrics.text import token_f1
from gkd_plus.report.stored import read_samples
from tests import tiny


def questions(count, answered=True):
    rows = [{"question": q, "answer": a, "level": i} for i, (q, a) in enumerate(tiny.pairs(count))]
    return Dataset.from_list(rows).remove_columns([] if answered else "answer")


def trainer_for(zoo, folder, metrics, held_out=None, **options):
    held_out = {"eval_dataset": questions(5) if held_out is None else held_out}
    return tiny.gkd(zoo, folder, eval_metrics=metrics, trainer=held_out, per_device_eval_batch_size=2, **options)


def test_a_function_gets_each_sample_with_its_own_columns(zoo, tmp_path):
    seen = []

    def odd_levels(prompts, completions, level, **columns):
        seen.extend(zip(prompts, completions, level, columns["references"], strict=True))
        return [each if each % 2 else None for each in level]

    metrics = trainer_for(zoo, tmp_path, [odd_levels, "token_f1"]).evaluate()
    model, tokenizer = tiny.gkd(zoo, tmp_path / "plain").model.eval(), tiny.tokenizer()
    expected = []
    for level, (question, answer) in enumerate(tiny.pairs(5)):
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        ids = model.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :]
        expected.append((question, tokenizer.decode(ids, skip_special_tokens=True).strip(), level, answer))
    assert seen == expected
    assert metrics["eval_sample_odd_levels"] == 2
    assert metrics["eval_sample_token_f1"] == pytest.approx(sum(token_f1(row[1], row[3]) for row in expected) / 5)


@pytest.mark.parametrize(("teacher", "expected"), [("student", 1), ("teacher", 0)])
def test_rows_without_an_answer_are_compared_with_the_teachers_sample(zoo, tmp_path, teacher, expected):
    trainer = trainer_for(zoo, tmp_path, ["exact_match"], questions(3, answered=False), teacher=teacher)
    assert trainer.evaluate()["eval_sample_exact_match"] == expected
    (samples,) = read_samples(tmp_path)
    assert all(row["reference"] == row["teacher"] and row["reference_is_teachers"] for row in samples["rows"])


def test_a_metric_chooses_the_saved_checkpoint(zoo, tmp_path):
    scores = iter([0.2, 0.9, 0.1])
    options = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "sample_metric_1"}
    trainer = trainer_for(zoo, tmp_path, [lambda prompts: [next(scores)]], questions(1), **options)
    trainer.train()
    trainer.save_model()
    assert json.loads((tmp_path / "gkd_plus_models.json").read_text())["saved_step"] == 2
    card = (tmp_path / "README.md").read_text()
    assert "from step 2, the best of 3" in card and "| metric_1 | 0.90" in card


def test_every_logged_name_may_choose_the_best_checkpoint(zoo, tmp_path):
    options = {"ce_weight": 0.5, "hidden_weight": 0.5}
    logged = [name for name in trainer_for(zoo, tmp_path, ["valid_json"], **options).evaluate() if "eval_" in name]
    with pytest.raises(ValueError, match="Did you mean `sample_valid_json`") as refusal:
        trainer_for(zoo, tmp_path, ["valid_json"], metric_for_best_model="valid_json", **options).train()
    assert [name for name in logged if name.removeprefix("eval_") not in str(refusal.value)] in (
        [],
        ["eval_model_preparation_time"],
    )


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("f1", "Did you mean `token_f1`"),
        ("no_such_module:score", "Cannot load the metric"),
        ("math:pi", "not a function"),
        (lambda completions, solution: [], r"takes \['solution'\].*level"),
        (lambda completions: 0.5, "must return a list"),
        (lambda completions: [1], "each of its 2 completions"),
        (lambda completions: [1 / 0], "raised ZeroDivisionError"),
    ],
)
def test_a_bad_metric_is_named(zoo, tmp_path, metric, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(zoo, tmp_path, [metric]).evaluate()


def test_a_reference_is_whole_though_its_tokens_were_cut(zoo, tmp_path):
    rows = [{"question": "cat", "answer": "dog runs " * 40 + "#### 7"}]
    trainer_for(zoo, tmp_path, ["answer_match"], rows, max_length=32).evaluate()
    assert read_samples(tmp_path)[0]["rows"][0]["reference"] == rows[0]["answer"]


def test_a_function_that_needs_references_gets_only_rows_that_have_one():
    metric = OwnMetric("longer", lambda completions, references: [len(each) for each in references])
    assert metric.scores([Sample("q", "c", [], reference, {}) for reference in (None, "abc")]) == [None, 3]


def test_answer_match_chooses_a_checkpoint_only_where_it_is_logged(zoo, tmp_path):
    best = {"metric_for_best_model": "sample_answer_match"}
    with pytest.raises(ValueError, match="`eval_metrics` adds"):
        trainer_for(zoo, tmp_path, ["token_f1"], **best).train()
    numbers = trainer_for(zoo, tmp_path, ["answer_match"], [{"question": "cat", "answer": "7"}], **best)
    numbers.train()
    assert "eval_sample_answer_match" in numbers.evaluate()
