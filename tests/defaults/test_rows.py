"""A row is trained as it is written, or not at all."""

from pathlib import Path

import pytest
import trl
import yaml
from datasets import Dataset

import gkd_plus
from tests import tiny
from tests.data.test_masks import with_template
from tests.defaults.trainers import build
from tests.tiny import chat


def long_row(words):
    return {"question": "cat" + " cat" * words, "answer": "dog" + " dog" * words}


@pytest.mark.parametrize("name", ["GKD", "Distillation", "SFT", "SFT alone", "Seq2SeqGKD"])
def test_a_row_is_whole_up_to_the_models_limit_and_left_out_beyond(zoo, tmp_path, caplog, name):
    kind, teacher = "bart" if name == "Seq2SeqGKD" else "llama", None if "alone" in name else "given"
    models = {"model": tiny.model(kind, max_position_embeddings=2048), "processing_class": tiny.tokenizer()}
    models |= {"teacher_model": teacher and tiny.model(kind, max_position_embeddings=4096)}
    trainer = build(name, zoo, tmp_path, [long_row(700), long_row(2100)], models)
    (row,) = trainer.train_dataset
    seen = tiny.tokenizer().decode(row["input_ids"]) + tiny.tokenizer().decode([y for y in row["labels"] if y >= 0])
    assert all(text in seen for text in long_row(700).values())
    assert "Left out are 1 rows (first: row 1 of the train set), since they need more than the 2,048" in caplog.text


def test_no_recipe_and_no_collator_cuts_a_row():
    for path in Path(gkd_plus.__file__).parents[1].glob("recipes/*.yaml"):
        assert not {"max_length", "max_prompt_length", "max_target_length"} & set(yaml.safe_load(path.read_text()))
    assert gkd_plus.AlignmentCollator(tiny.tokenizer())([long_row(700)])["input_ids"].shape[1] > 1400


@pytest.mark.parametrize(("longest", "block"), [(100, 1024), (1300, 1302)])
@pytest.mark.parametrize("streaming", [False, True])
def test_a_packed_block_is_1024_tokens_or_the_longest_row(tmp_path, longest, block, streaming):
    data = Dataset.from_list([{"text": "a" + " cat" * words} for words in [longest] + [100] * 30])
    args = gkd_plus.SFTConfig(str(tmp_path), **tiny.SGD, packing=True)
    model, rows = tiny.model(max_position_embeddings=4096), data.to_iterable_dataset() if streaming else data
    packed = gkd_plus.SFTTrainer(model, args, train_dataset=rows, processing_class=tiny.tokenizer()).train_dataset
    lengths = [len(row["input_ids"]) for row in packed]
    assert block - 102 < max(lengths) <= block and sum(lengths) == longest + 2 + 30 * 102


TRLS_FORMATS = {
    "text": {"text": "a cat"},
    "completion": {"prompt": "a cat", "completion": " runs"},
    "messages": {"messages": chat("cat", "dog", "bird", "tree")},
    "turns": {"prompt": chat("cat", "dog", "bird"), "completion": chat("cat", "tree")[1:]},
    "ShareGPT": {"conversations": [{"from": "user", "value": "cat"}, {"from": "assistant", "value": "dog"}]},
    "ids": {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]},
    "labels": {"input_ids": [5, 6, 7, 8], "labels": [5, -100, 7, 8]},
}


@pytest.mark.parametrize("template", ["qwen2_5", "llama3", "qwen3"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"completion_only_loss": False},
        {"completion_only_loss": True},
        {"assistant_only_loss": True},
        {"max_length": 3},
    ],
)
def test_trls_formats_get_trls_ids_and_masks(tmp_path, template, options):
    tokenizer = with_template(template)
    model = tiny.model(vocab_size=len(tokenizer), layers=1)
    for name, row in TRLS_FORMATS.items():
        if "assistant_only_loss" in options and name not in ("messages", "turns"):
            continue
        ours, theirs = (
            library.SFTTrainer(
                model,
                library.SFTConfig(str(tmp_path), **tiny.SGD | options),
                None,
                Dataset.from_list([row]),
                None,
                tokenizer,
            )
            for library in (gkd_plus, trl)
        )
        found = [[(each["input_ids"], each["labels"]) for each in built.train_dataset] for built in (ours, theirs)]
        assert found[0] == found[1], name


@pytest.mark.parametrize("name", ["SFT", "SFT alone"])
def test_sft_trains_what_a_row_says(zoo, tmp_path, name):
    muted = [*chat("cat"), {"role": "assistant", "content": "red", "weight": 0}, *chat("bird", "blue")]
    rows = [{"question": "cat", "answer": "dog", "system": "river", "messages": None}, {"messages": muted}]
    rows = [dict.fromkeys(rows[0]) | row for row in rows]
    asked, turns = build(name, zoo, tmp_path, rows).train_dataset
    decode = tiny.tokenizer().decode
    assert "river" in decode(asked["input_ids"]) and decode([y for y in asked["labels"] if y >= 0]) == "dog<|im_end|>\n"
    loss = decode([y for y in turns["labels"] if y >= 0])
    assert "red" in decode(turns["input_ids"]) and "red" not in loss and "cat" in loss and "blue" in loss


@pytest.mark.parametrize("name", ["GKD", "SFT"])
def test_a_length_above_the_models_limit_cuts_to_that_limit(zoo, tmp_path, name):
    (row,) = build(name, zoo, tmp_path, [long_row(150)], max_length=1024).train_dataset
    assert len(row["input_ids"]) == 256
