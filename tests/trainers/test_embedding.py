import json
import math

import pytest
import torch
from datasets import Dataset, DatasetDict
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules
from sentence_transformers.util import pairwise_cos_sim
from torch.testing import assert_close
from transformers import AutoModel

from gkd_plus import EmbeddingConfig, EmbeddingTrainer
from gkd_plus.cli.main import run
from tests import reference, tiny

PAIRS = Dataset.from_list([{"question": q, "answer": a} for q, a in tiny.pairs(16)])


def build(zoo, folder, data=PAIRS, trainer=None, **options):
    return EmbeddingTrainer(
        str(zoo / "bert"), EmbeddingConfig(str(folder), **tiny.SGD | options), data, data, **trainer or {}
    )


def test_loss_matches_the_reference_and_no_right_answer_is_a_negative(zoo, tmp_path):
    questions, answers = ["cat", "dog", "bird", "cat"], ["red", "red", "blue", "tree"]
    data = Dataset.from_dict({"query": questions, "positive": answers, "negatives": [[], ["house"], ["blue"], None]})
    trainer = build(
        zoo, tmp_path, data, {"teacher_model": str(zoo / "bert_teacher")}, divergence="reverse_kl", ce_weight=0.5
    )
    excluded = torch.zeros(4, 6, dtype=torch.bool)
    for row, column in [(0, 1), (0, 3), (1, 0), (2, 5), (3, 0), (3, 1)]:
        excluded[row, column] = True
    scores = [
        20
        * model.similarity(model.encode(questions), model.encode([*answers, "house", "blue"])).masked_fill(
            excluded, -math.inf
        )
        for model in (trainer.model, trainer.teacher_model)
    ]
    expected = reference.loss(*scores, torch.arange(4), ce_weight=0.5, divergence="reverse_kl")
    assert trainer.train().training_loss == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("pooling", "normalize", "lora"), [("mean", True, False), ("cls", False, False), (None, True, True)]
)
def test_training_raises_recall_and_the_result_loads(zoo, tmp_path, pooling, normalize, lora):
    options = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 30, "per_device_train_batch_size": 16}
    extra = {"peft_config": tiny.lora(task_type="FEATURE_EXTRACTION", r=8)} if lora else {}
    options |= {"pooling": pooling, "normalize": normalize, "similarity_scale": 20.0 if normalize else 1.0}
    trainer, kind = build(zoo, tmp_path, trainer=extra, **options), "cosine" if normalize else "dot"
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    assert all(after[f"eval_{kind}_{name}"] > before[f"eval_{kind}_{name}"] for name in ("recall@1", "mrr@10"))
    trainer.save_model()
    loaded = SentenceTransformer(str(tmp_path), device="cpu")
    assert_close(loaded.encode(["a cat"]), trainer.model.encode(["a cat"]))
    assert loaded[1].pooling_mode == (pooling or "mean")
    assert (abs((loaded.encode("a cat") ** 2).sum() - 1) < 1e-4) == normalize


def test_resume_gives_the_same_weights(zoo, tmp_path):
    whole, resumed = (
        build(zoo, tmp_path, max_steps=3, save_strategy="steps", save_steps=2, learning_rate=0.01) for _ in range(2)
    )
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert_close(tiny.weights(resumed.model), tiny.weights(whole.model))


def test_a_missing_answer_names_the_row(zoo, tmp_path):
    with pytest.raises(ValueError, match="row 1.*dataset_columns"):
        build(zoo, tmp_path, Dataset.from_dict({"question": ["a", "b"], "answer": ["c", None]}))


ROWS = [{"question": q, "answer": a, "negative": f"{a} {q}"} for q, a in tiny.pairs(4, seed=3)]


def cosines(model, *columns):
    asked = model.encode_query([row["question"] for row in ROWS], convert_to_tensor=True)
    offered = (model.encode_document([row[name] for row in ROWS], convert_to_tensor=True) for name in columns)
    return torch.stack([20 * pairwise_cos_sim(asked, each) for each in offered], 1)


def test_a_cross_encoder_scores_each_rows_own_texts_and_the_hardest_other(zoo, tmp_path):
    teacher = tiny.save_head(tmp_path / "reranker", num_labels=1)
    trainer = build(zoo, tmp_path, ROWS, {"teacher_model": teacher}, ce_weight=0.0, reranked_negatives=1)
    texts, each = [row[name] for name in ("answer", "negative") for row in ROWS], []
    for place, row in enumerate(ROWS):
        ours = 20 * trainer.model.similarity(trainer.model.encode(row["question"]), trainer.model.encode(texts))[0]
        kept = [place, place + 4, max(set(range(8)) - {place, place + 4}, key=ours.__getitem__)]
        pairs = [(row["question"], texts[i]) for i in kept]
        theirs = CrossEncoder(teacher).predict(pairs, activation_fn=torch.nn.Identity())
        each.append(reference.loss(ours[kept][None], torch.tensor(theirs)[None]).item())
    assert trainer.train().training_loss == pytest.approx(sum(each) / 4, rel=1e-3)


@pytest.mark.parametrize(
    ("cells", "scores"),
    [
        ({"label": "[3, -2]"}, [3.0, -2.0]),
        ({"negative_score": -2, "positive_score": 3}, [3.0, -2.0]),
        ({"scores": [0.5, 0.25]}, [10.0, 5.0]),
        ({"score": 4}, [4.0]),
    ],
)
def test_stored_scores_and_margins_teach(zoo, tmp_path, cells, scores):
    trainer = build(zoo, tmp_path, [row | cells for row in ROWS])
    ours, theirs = cosines(trainer.model, "answer", "negative"), torch.tensor([scores] * 4)
    margin = (ours[:, 0] - ours[:, 1] - theirs[:, 0]).square().mean()
    wanted = reference.loss(ours, theirs, divergence="forward_kl") if scores[1:] else margin
    assert trainer.train().training_loss == pytest.approx(wanted.item(), rel=1e-3)


def test_prompts_are_each_models_own_and_the_callers_models_stay_as_they_were(zoo, tmp_path):
    student = SentenceTransformer(str(zoo / "bert"), prompts={"document": "the "})
    teacher = SentenceTransformer(str(zoo / "bert_teacher"), prompts={"query": "red ", "document": "a "}).train()
    rows = Dataset.from_list(ROWS)
    args = EmbeddingConfig(str(tmp_path), **tiny.SGD, prompts={"anchor": "cat "}, max_length=100)
    trainer = EmbeddingTrainer(student, args, rows, teacher_model=teacher, loss=losses.MarginMSELoss)
    embedded = (
        student.encode_query(list(rows["question"])),
        *(student.encode_document(list(rows[x])) for x in ("answer", "negative")),
    )
    margins = torch.tensor((embedded[0] * (embedded[1] - embedded[2])).sum(1))
    theirs = cosines(teacher, "answer", "negative") / 20
    teacher.train()
    wanted = (margins - theirs[:, 0] + theirs[:, 1]).square().mean().item()
    assert trainer.train().training_loss == pytest.approx(wanted, rel=1e-3)
    assert len(student) == 2 and teacher.training and teacher.max_seq_length == 256
    trainer.save_model()
    assert SentenceTransformer(str(tmp_path)).prompts == {"query": "cat ", "document": "the "}


def test_a_callers_loss_gets_rows_as_the_library_reads_them(zoo, tmp_path):
    rows = Dataset.from_list([{"left": q, "right": a, "score": 0.5} for q, a in tiny.pairs(4)])
    trainer = build(zoo, tmp_path, rows, {"loss": losses.CosineSimilarityLoss})
    ours = pairwise_cos_sim(*(trainer.model.encode(list(rows[name])) for name in ("left", "right")))
    assert trainer.train().training_loss == pytest.approx((ours - 0.5).square().mean().item(), rel=1e-4)


def test_several_data_sets_train_in_whole_batches_without_duplicates(zoo, tmp_path):
    rows = [{"query": f"red {i}", "passage": f"cat {i}", "negatives": [f"dog {i}"] * (i % 2)} for i in range(16)]
    data = DatasetDict(
        first=Dataset.from_list(rows[:8]), second=Dataset.from_list(rows[8:]).remove_columns("negatives")
    )
    trainer = build(zoo, tmp_path, data, batch_sampler="no_duplicates", max_steps=4)
    assert [len(batch["question_input_ids"]) for batch in trainer.get_train_dataloader()] == [4] * 4
    assert trainer.train().training_loss > 0 and "eval_cosine_mrr@10" in "".join(trainer.evaluate()).replace(
        "_first", ""
    )


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (PAIRS, {"per_device_train_batch_size": 1}, "loss is 0"),
        ([{"question": q, "answer": "yes"} for q in "abc"], {}, "loss would be 0"),
        ([{"question": q, "answer": q, "label": 1} for q in "abc"], {}, "loss would be 0"),
        ([{"text": "a cat"}], {}, "need an embedding model as the teacher"),
        ([ROWS[0] | {"scores": [1, 2, 3]}], {}, "3 scores and 1 negatives"),
        ([ROWS[0] | {"score": score} for score in ("0,5", "1")], {}, "row 0.*must be a number"),
        ([ROWS[0] | {"score": score} for score in (None, 1)], {}, "row 0.*0 scores"),
        ([ROWS[0] | {"score": 0.7, "label": 1}], {}, "could be the scores"),
        ([{"id": 1, "text": "a cat"}, {"id": 2, "text": ""}], {}, "row 1.*none of"),
        ([{"the cat sat on the mat": "a dog"}], {}, "would be its header"),
        ([ROWS[0] | {"negative": "['a', 'b']"}], {}, "as Python prints it"),
    ],
)
def test_rows_that_cannot_teach_are_refused(zoo, tmp_path, rows, options, message):
    with pytest.raises(ValueError, match=message):
        build(zoo, tmp_path, rows, **options)


def test_pairs_that_are_marked_wrong_are_not_trained_as_right_beside_a_teacher(zoo, tmp_path):
    rows = [{"sentence1": q, "sentence2": a, "label": i % 2} for i, (q, a) in enumerate(tiny.pairs(4))]
    with pytest.raises(ValueError, match="differ in their `label`"):
        build(zoo, tmp_path, rows, {"teacher_model": str(zoo / "bert_teacher")})


def test_shrink_keeps_all_modules(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parts = [modules.Transformer(str(zoo / "bert")), modules.Pooling(16, "cls"), modules.Dense(16, 12)]
    whole = SentenceTransformer(modules=parts, prompts={"query": "red "})
    whole.max_seq_length = 40
    whole.save("whole")
    run(["shrink", "whole", "copy", "--layers=2"])
    assert_close(SentenceTransformer("copy").encode_query("a cat " * 50), whole.encode_query("a cat " * 50))


def test_plain_sentences_teach_across_widths(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, width in enumerate((16, 32)):
        tiny.model("bert", seed, AutoModel, width=width, initializer_range=0.02).save_pretrained(f"wide{width}")
        tiny.tokenizer(template=None).save_pretrained(f"wide{width}")
    Dataset.from_dict({"line": [" ".join(pair) for pair in tiny.pairs(600)]}).to_csv("rows.csv")
    run(["init", "--student=wide16", "--teacher=wide32", "--data=rows.csv"])
    assert "gkd-plus embedding --config" in capsys.readouterr().out
    run(["embedding", "--config=recipe.yaml", "--learning_rate=0.003", "--max_steps=150"])
    run(["eval", "--config=recipe.yaml"])
    scores = json.loads((tmp_path / "runs/recipe/eval.json").read_text())
    assert scores["student"]["agreement"] > scores["base"]["agreement"] + 0.05
    assert SentenceTransformer("runs/recipe").encode("a cat").shape == (16,)
