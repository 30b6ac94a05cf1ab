"""Rows travel whole from the data set to the loss."""

import json
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset

from gkd_plus import SFTConfig, SFTTrainer
from gkd_plus.data.batching import batches
from gkd_plus.data.sources import load_source
from gkd_plus.types import Teacher
from tests import tiny
from tests.tiny import gkd


class Spy:
    """A term that keeps what reaches the loss."""

    needs = reads = frozenset()

    def __init__(self, trainer):
        self.seen = []
        trainer.distillation_step.terms.append(self)

    def count(self, rows):
        return 1

    def __call__(self, student, teacher, packed, count):
        self.seen.append(packed)
        return torch.zeros(()), {}

    @property
    def rows(self):
        return [row for packed in self.seen for row in packed.rows]


ITEMS = [
    {"question": q, "answer": a, "id": f"{i:03}", "format": "mine", "extra": {"tags": [i, i]}}
    for i, (q, a) in enumerate(tiny.pairs(8))
]


@pytest.mark.parametrize("lmbda", [0.0, 1.0])
@pytest.mark.parametrize("form", ["table", "shuffled", "stream", "list", "file"])
def test_columns_reach_the_loss_with_their_rows(zoo, tmp_path, form, lmbda):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ITEMS)))
    table = Dataset.from_list(ITEMS)
    forms = {"table": table, "shuffled": table.shuffle(0), "stream": table.to_iterable_dataset(), "list": ITEMS}
    data = load_source(str(tmp_path / "rows.jsonl"), "train") if form == "file" else forms[form]
    trainer = gkd(zoo, tmp_path, data=data, lmbda=lmbda, gradient_accumulation_steps=2)
    spy = Spy(trainer)
    trainer.train()
    trainer.evaluate(data)
    assert sorted((row.columns for row in spy.rows), key=lambda cells: cells["id"]) == [x for x in ITEMS for _ in "ab"]
    for row in spy.rows:
        assert f"\n{row.columns['question']}<|im_end|>" in trainer.processing_class.decode(row.input_ids)


def test_sft_rows_keep_their_columns(zoo, tmp_path):
    data = tiny.chats(4).add_column("id", list("abcd"))
    args = SFTConfig(str(tmp_path), **tiny.SGD)
    trainer = SFTTrainer(str(zoo / "student"), args, train_dataset=data, teacher_model=str(zoo / "teacher"))
    spy = Spy(trainer)
    trainer.train()
    assert {row.columns["id"]: row.input_ids for row in spy.rows} == {
        x["id"]: x["input_ids"] for x in trainer.train_dataset
    }


@pytest.mark.parametrize("collated", [False, True])
def test_per_token_fields_stay_with_their_tokens_through_padding_and_cuts(zoo, tmp_path, collated):
    def item(prompt, answer):
        ids = [0, 0, *range(10, 10 + prompt + answer)]
        labels = [-100] * (2 + prompt) + ids[2 + prompt :]
        return {
            "input_ids": ids,
            "labels": labels,
            "attention_mask": [int(i > 0) for i in ids],
            "bonus": [i / 2 for i in ids],
        }

    def left_padding(items):
        columns = {key: [torch.tensor(each[key]) for each in items] for key in items[0]}
        return {key: torch.nn.utils.rnn.pad_sequence(rows, True, 0, "left") for key, rows in columns.items()}

    data = Dataset.from_list([item(3, 2), item(30, 4), item(4, 30), item(25, 25)])
    extra = {"data_collator": left_padding} if collated else {}
    trainer = gkd(zoo, tmp_path, data=data, trainer=extra, max_length=16)
    spy = Spy(trainer)
    trainer.train()
    (packed,) = spy.seen
    assert len(packed.labels) == (61 if collated else 26) and torch.equal(packed.per_token("bonus"), packed.labels / 2)


def test_rows_are_padded_by_the_layout_alone(zoo, tmp_path):
    trainer = gkd(zoo, tmp_path, "gpt2", lmbda=0.5, max_steps=3, gradient_accumulation_steps=2)
    with patch.object(batches, "padded_with_mask", wraps=batches.padded_with_mask) as padding:
        trainer.train()
        assert not padding.called
        assert next(iter(trainer.get_train_dataloader()))["input_ids"].shape[0] == 4 and padding.called


def test_a_teacher_of_ones_own_hears_of_each_step_and_update(zoo, tmp_path):
    events, plain = [], gkd(zoo, tmp_path, max_steps=2, gradient_accumulation_steps=2, per_device_train_batch_size=2)

    class Own(Teacher):
        provides = frozenset({"logits"})

        def expect(self, rows):
            events.append(len(rows))

        def score(self, rows, needs):
            events.append("score")
            return plain.distillation_step.teacher.score(rows, needs)

        def after_update(self, student):
            events.append(tiny.weights(student)["lm_head.weight"].sum().item())

    trainer = gkd(
        zoo, tmp_path, teacher=Own(), max_steps=2, gradient_accumulation_steps=2, per_device_train_batch_size=2
    )
    trainer.train(), plain.train()
    final = tiny.weights(plain.model)["lm_head.weight"].sum().item()
    assert events[:3] == events[4:7] == [4, "score", "score"] and events[3] != final == events[7]
    with pytest.raises(ValueError, match="`seq_kd` needs `completions`"):
        gkd(zoo, tmp_path, teacher=Own(), seq_kd=True)
    wrapped = gkd(zoo, tmp_path, seq_kd=True)
    wrapped.distillation_step.teacher = Own()
    with pytest.raises(ValueError, match="`completions` method"):
        wrapped.train()
