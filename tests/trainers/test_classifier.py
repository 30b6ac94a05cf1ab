import csv
import json
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from datasets import ClassLabel, Dataset

from gkd_plus import ClassifierConfig, ClassifierTrainer
from gkd_plus.cli.main import run
from tests import reference, tiny

TEXTS, LABELS = [question for question, _ in tiny.pairs(4)], ["Red", "Green", "Blue"]
MANY = {"problem_type": "multi_label_classification", "labels": LABELS}
HEADS = {
    "accuracy": {"labels": LABELS},
    "label_f1": MANY,
    "concordance": {"num_labels": 1},
    "tag_f1": {"head": "TokenClassification", "labels": ["O", "PET"]},
    "token_f1": {"head": "QuestionAnswering"},
}


def build(folder, rows, head, student=None, **options):
    names = [
        tiny.save_head(folder / name, seed=seed, **own)
        for seed, (name, own) in enumerate([("s", student or head), ("t", head)])
    ]
    rows = Dataset.from_list(rows) if isinstance(rows, list) else rows
    args = ClassifierConfig(
        str(folder / "out"), **tiny.SGD | {"distill_temperature": 2.0, "hidden_weight": 0.0} | options
    )
    return ClassifierTrainer(names[0], args, rows, teacher_model=names[1])


def outputs(trainer, *texts, **given):
    """Each model's, of one row alone."""
    sides = trainer.student, trainer.teacher
    return [side.model(**side.tokenizer(*texts, return_tensors="pt"), **given) for side in sides]


def kl(ours, theirs):
    return reference.loss(ours, theirs, divergence="forward_kl", distill_temperature=2.0).item()


def assert_terms(trainer, **wanted):
    trainer.train()
    assert {name: tiny.logged(trainer, name)[0] for name in wanted} == pytest.approx(wanted, rel=1e-4)


def test_labels_are_matched_by_name_across_tokenizers_and_count_where_they_exist(tmp_path):
    rows = [{"text": text, "label": label} for text, label in zip(TEXTS, ["blue", "1", None, "-1"], strict=True)]
    trainer = build(tmp_path, rows, HEADS["accuracy"], {"labels": ["blue", "red", "green"], "words": tiny.WORDS[::-1]})
    ours, theirs = (
        torch.cat([x.logits for x in side]) for side in zip(*(outputs(trainer, x) for x in TEXTS), strict=True)
    )
    task = F.cross_entropy(ours[:2], torch.tensor([0, 2]), reduction="sum").item() / 4
    assert_terms(trainer, divergence=kl(ours, theirs[:, [2, 0, 1]]), task_loss=task)


def test_a_data_sets_own_numbering_of_the_labels_holds(tmp_path):
    rows = Dataset.from_dict({"text": TEXTS[:2], "label": [0, 2]}).cast_column("label", ClassLabel(names=LABELS[::-1]))
    assert list(build(tmp_path, rows, HEADS["accuracy"]).train_dataset["label"]) == ['"Blue"', '"Red"']


@pytest.mark.parametrize("label", ["red; blue", '["Blue", "Red"]', "[1, 0, 1]", "0,2"])
def test_many_labels_each_get_a_sigmoid(tmp_path, label):
    trainer = build(tmp_path, [{"text": TEXTS[0], "label": label}], MANY)
    ours, theirs = outputs(trainer, TEXTS[0], labels=torch.tensor([[1.0, 0, 1]]))
    both = (torch.stack([x.logits[0], torch.zeros(3)], 1) for x in (ours, theirs))
    assert_terms(trainer, divergence=kl(*both), task_loss=ours.loss.item())


@pytest.mark.parametrize(("problem", "loss"), [("regression", F.mse_loss), (None, F.binary_cross_entropy_with_logits)])
def test_one_score_gets_the_squared_error(tmp_path, problem, loss):
    rows = [{"query": TEXTS[0], "passage": TEXTS[1], "score": 0.75}]
    trainer = build(tmp_path, rows, {"num_labels": 1, "problem_type": problem})
    ours, theirs = (x.logits[0] for x in outputs(trainer, *TEXTS[:2]))
    assert_terms(trainer, divergence=F.mse_loss(ours, theirs).item(), task_loss=loss(ours, torch.tensor([0.75])).item())


def test_a_words_tag_is_its_first_tokens(tmp_path):
    rows = [{"tokens": ["the", "cats", "dog"], "ner_tags": [0, 1, 1]}, {"tokens": ["red"], "ner_tags": None}]
    trainer = build(tmp_path, rows, HEADS["tag_f1"])
    first, second = (
        outputs(trainer, "the cats dog", labels=torch.tensor([[-100, 0, 1, -100, 1, -100]])),
        outputs(trainer, "red"),
    )
    both = (torch.cat([x.logits[0], y.logits[0]]) for x, y in zip(first, second, strict=True))
    assert_terms(trainer, divergence=kl(*both), task_loss=first[0].loss.item() / 2)


def test_a_span_is_learnt_over_each_rows_own_tokens(tmp_path):
    rows = [
        {"question": "red", "context": "a cat near a cat", "answers": {"text": ["a cat"], "answer_start": [11]}},
        {"question": "blue bird", "context": "tree", "answers": None},
    ]
    trainer = build(tmp_path, rows, HEADS["token_f1"])
    places = {"start_positions": torch.tensor([6]), "end_positions": torch.tensor([7])}
    found = outputs(trainer, "red", "a cat near a cat", **places), outputs(trainer, "blue bird", "tree")
    each = [kl(ours[name], theirs[name]) for ours, theirs in found for name in ("start_logits", "end_logits")]
    assert_terms(trainer, divergence=sum(each) / 4, task_loss=found[0][0].loss.item() / 2)


@pytest.mark.parametrize(
    ("row", "head", "student", "message"),
    [
        ({"label": "pink"}, HEADS["accuracy"], None, "row 0.*'pink' is none of the teacher's"),
        ({}, HEADS["accuracy"], {"labels": ["a", "b", "c"]}, "matched by name"),
        ({}, HEADS["accuracy"], MANY, "another task"),
        ({}, {"head": "MaskedLM"}, None, "BertForMaskedLM"),
        ({}, HEADS["tag_f1"], HEADS["tag_f1"] | {"words": tiny.WORDS[::-1]}, "different tokenizers"),
        ({"tags": "O"}, HEADS["tag_f1"], None, "2 words and 1 tags"),
        ({"context": "a tree", "answer": "bird"}, HEADS["token_f1"], None, "not a part of its context"),
        ({"label": 3}, HEADS["concordance"], None, "problem_type"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(tmp_path, row, head, student, message):
    with pytest.raises(ValueError, match=message):
        build(tmp_path, [{"text": "red cat"} | row], head, student)


def test_each_role_has_one_column_for_all_rows(tmp_path, caplog):
    rows = [{"question": "red", "answer": "cat", "label": label, "score": 1} for label in (0, None)]
    found = build(tmp_path, rows, HEADS["concordance"]).train_dataset
    assert (list(found["text_pair"]), list(found["label"])) == (["cat"] * 2, ["0.0", None])
    many = build(tmp_path, [{"text": "red", "labels": labels} for labels in ([], [2], None)], MANY).train_dataset
    assert list(many["label"]) == ["[]", '["Blue"]', None] and "{0: 'Red', 1: 'Green', 2: 'Blue'}" in caplog.text


def test_long_texts_and_unused_columns_are_named(tmp_path, caplog):
    build(
        tmp_path, [{"text": "red cat " * 200, "source": "web"}, {"text": "dog", "source": None}], HEADS["accuracy"]
    ).train()
    assert "1 rows (first: row 0) go beyond the 256 tokens" in caplog.text and "`source` (1 rows)" in caplog.text


@pytest.mark.parametrize("metric", HEADS)
def test_a_file_goes_from_init_to_a_smaller_model_and_its_report(tmp_path, monkeypatch, capsys, metric):
    monkeypatch.chdir(tmp_path)
    tiny.save_head(tmp_path / "teacher", layers=4, **HEADS[metric])
    label = {"accuracy": "red", "label_f1": "red|blue", "concordance": "", "tag_f1": "O PET O", "token_f1": "river"}[
        metric
    ]
    rng = random.Random(0)
    with open("rows.csv", "w", newline="") as file:
        rows = [
            [" ".join(rng.sample(tiny.WORDS, 3)), " ".join(["river", *rng.sample(tiny.WORDS, 3)]), label or i % 2]
            for i in range(200)
        ]
        csv.writer(file, delimiter=";").writerows([["Our texts"], [], ["Sentence", "Context", "Label"], *rows])
    run(["shrink", "teacher", "small", "--layers=1"])
    run(["init", "--student=small", "--teacher=teacher", "--data=rows.csv"])
    assert "gkd-plus classifier --config recipe.yaml" in capsys.readouterr().out
    for job, message in (("gkd", "`gkd-plus classifier`"), ("classifier", "not measured during training")):
        with pytest.raises(ValueError, match=message):
            run([job, "--config=recipe.yaml", "--metric_for_best_model=agreement"])
    run(["classifier", "--config=recipe.yaml", "--learning_rate=0.01", "--max_steps=40", "--task_weight=0"])
    assert "rows a second" in capsys.readouterr().out
    run(["eval", "--config=recipe.yaml", '--require={"agreement": 0.3}'])
    scores = json.loads((tmp_path / "runs/recipe/eval.json").read_text())
    assert all(0 <= scores[role][metric] <= 1 for role in ("base", "student", "teacher"))
    assert scores["base"]["agreement"] < scores["student"]["agreement"] <= scores["teacher"]["agreement"] == 1
    run(["report", "runs/recipe"])
    page = (tmp_path / "runs/recipe/report.html").read_text()
    assert metric in page and "did not finish" not in page


def test_an_encoder_without_a_head_gets_the_teachers_and_rows_are_held_out_unasked(zoo, tmp_path, capsys):
    teacher = tiny.save_head(tmp_path / "teacher", **MANY)
    Dataset.from_dict({"review": [" ".join(pair) for pair in tiny.pairs(60)]}).to_csv(tmp_path / "rows.csv")
    names = [f"--model_name_or_path={zoo / 'bert'}", f"--teacher_model_name_or_path={teacher}", "--max_steps=1"]
    run(["classifier", *names, f"--dataset_name={tmp_path / 'rows.csv'}", f"--output_dir={tmp_path / 'out'}"])
    config = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out").config
    assert (list(config.id2label.values()), config.problem_type) == (LABELS, MANY["problem_type"])
    assert "agreement" in capsys.readouterr().out
