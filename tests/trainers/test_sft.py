import pytest
import torch
import trl
from datasets import Dataset
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from gkd_plus import SFTConfig, SFTTrainer
from tests import reference, tiny
from tests.tiny import chats, logged, weights


def trained(zoo, folder, data, teacher=None, model="student", **options):
    args = SFTConfig(str(folder), **tiny.SGD | options)
    model = str(zoo / model) if isinstance(model, str) else model
    trainer = SFTTrainer(
        model, args, train_dataset=data, processing_class=tiny.tokenizer(), teacher_model=teacher and str(zoo / teacher)
    )
    trainer.train()
    return trainer


def outcome(trainer):
    return weights(trainer.model), torch.tensor(logged(trainer, "loss"))


@pytest.mark.parametrize(
    "options", [{}, {"packing": True, "max_length": 64}, {"padding_free": True, "max_length": None}]
)
@pytest.mark.parametrize("teacher", [None, "tied_teacher"])
def test_cross_entropy_alone_gives_trls_weights(zoo, tmp_path, options, teacher):
    theirs = trl.SFTTrainer(
        str(zoo / "student"), trl.SFTConfig(str(tmp_path), **tiny.SGD | options), train_dataset=chats(16)
    )
    theirs.train()
    ours = trained(zoo, tmp_path, chats(16), teacher, distill_weight=0.0, **options)
    assert_close(outcome(ours), outcome(theirs))


def test_a_mixture_of_experts_keeps_its_balancing_loss(zoo, tmp_path):
    options = {"router_aux_loss_coef": 0.5, "distill_weight": 0.0, "per_device_train_batch_size": 1}
    runs = [
        trained(zoo, tmp_path, chats(4), teacher, tiny.model("mixtral"), **options)
        for teacher in (None, "tied_teacher")
    ]
    assert_close(*map(outcome, runs))


@pytest.mark.parametrize("packing", [False, True])
def test_loss_with_a_teacher_matches_the_reference(zoo, tmp_path, packing):
    trainer = trained(zoo, tmp_path, chats(4), "teacher", packing=packing, max_length=96)
    student, tokenizer = AutoModelForCausalLM.from_pretrained(zoo / "student"), tiny.tokenizer()
    batch = tokenizer.apply_chat_template(list(chats(4)["messages"]), padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    expected = reference.causal_loss(student, trainer.teacher_model, batch, ce_weight=1.0)
    assert logged(trainer, "loss") == [pytest.approx(expected.item(), rel=1e-5)]


@pytest.mark.parametrize("streaming", [False, True])
def test_other_formats_give_the_tokens_of_trls_own(zoo, tmp_path, streaming):
    mine = Dataset.from_list([{"in": q, "out": a} for q, a in tiny.pairs(4)])
    for columns, native in [
        ({"instruction": "in", "output": "out"}, chats(4)),
        ({"prompt": "in", "completion": "out"}, mine.rename_columns({"in": "prompt", "out": "completion"})),
    ]:
        mapped = trained(zoo, tmp_path, mine.to_iterable_dataset() if streaming else mine, dataset_columns=columns)
        expected = trained(zoo, tmp_path, native, assistant_only_loss="instruction" in columns)
        assert [row["labels"] for row in mapped.train_dataset] == [row["labels"] for row in expected.train_dataset]
