import math

import pytest
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from torch.testing import assert_close

from gkd_plus import EmbeddingConfig, EmbeddingTrainer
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
