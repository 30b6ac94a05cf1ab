"""A turn means the same under the teacher's template as under the student's."""

import re
from itertools import permutations

import pytest

from gkd_plus import GKDConfig
from gkd_plus.config.encoders import encoder_of
from gkd_plus.config.teacher_entries import read_entries
from gkd_plus.data.batching.collator import RowCollator
from gkd_plus.data.encode.episodes import between_turns, end_of_a_call
from gkd_plus.wiring.planning import make_plan
from tests import tiny
from tests.data.test_formats import encode, supervised
from tests.data.test_masks import TEMPLATES, with_template

THINKERS = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "deepseek_r1_distill"]


@pytest.mark.parametrize(("ours", "theirs"), list(permutations(THINKERS, 2)))
def test_reasoning_lies_in_one_block_and_the_answer_outside_it(tmp_path, ours, theirs):
    for name in (ours, theirs):
        tokenizer = with_template(name)
        tokenizer.save_pretrained(tmp_path / name)
        tiny.model(vocab_size=len(tokenizer)).save_pretrained(tmp_path / name)
    args = GKDConfig(str(tmp_path / "out"), **tiny.QUIET, lmbda=1.0, align_tokenizers=True)
    plan = make_plan(args, str(tmp_path / ours), read_entries(args, tmp_path / theirs))
    rows = [{"question": "cat"}, {"question": "cat", "answer": "dog"}]
    row, answered = RowCollator(encoder_of(plan, training=False), plan.batches).rows(rows)
    student, teacher = plan.student.tokenizer, plan.sources[0].info.tokenizer
    is_open = student.decode(row.prompt).rstrip().endswith("<think>")
    read = teacher.decode(plan.teacher.rows(plan)(answered).row.input_ids).partition("cat")[2]
    assert re.findall("</?think>|dog", read) in (["dog"], ["<think>", "</think>", "dog"]), read
    for text in ["river\n</think>\n\ndog"] if is_open else ["<think>\nriver\n</think>\n\ndog", "dog"]:
        sampled = row.completed([*student.encode(text), student.eos_token_id], "student")
        read = teacher.decode(plan.teacher.rows(plan)(sampled).row.input_ids).partition("cat")[2]
        found = re.findall("</?think>|river|dog", read)
        expected = (
            [["<think>", "river", "</think>", "dog"]] if "river" in text else [["dog"], ["<think>", "</think>", "dog"]]
        )
        assert found in expected, read


def test_each_result_has_its_own_name_and_follows_the_token_that_ends_a_call():
    tokenizer = with_template("gemma4")
    stops = tokenizer.convert_tokens_to_ids(["<turn|>", "<|tool_response>"])
    results = [{"role": "tool", "name": name, "content": name.upper()} for name in ("add", "halve")]
    text = tokenizer.decode(end_of_a_call(tokenizer, {}, stops) + between_turns(tokenizer, results, {}, stops))
    assert re.findall(r"<\|tool_response>response:(\w+).*?([A-Z]+)", text) == [("add", "ADD"), ("halve", "HALVE")]


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "olmo" in name])
def test_a_turn_that_ends_otherwise_than_the_last_has_no_loss_on_the_next(name):
    tokenizer = with_template(name)
    tokenizer.eos_token = "</s>"
    loss = supervised(encode({"messages": tiny.chat("cat", "dog", "bird", "tree")}, tokenizer), tokenizer)
    assert "dog<|im_end|>" in loss and "<|im_start|>" not in loss
