"""The two keys of `dataset_columns` that give text, in every format that has a prompt."""

import pytest

from gkd_plus.data.formats import TEACHERS_ANSWER, read_example

ASKED, ANSWER = {"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}
TEXT = 'Reply as {"pet": {question}}.'
ROWS = [
    {"question": "cat", "answer": "dog"},
    {"messages": [ASKED, ANSWER]},
    {"prompt": [ASKED], "completion": [ANSWER]},
    {"instruction": "cat", "output": "dog"},
    {"conversations": [{"from": "human", "value": "cat"}, {"from": "gpt", "value": "dog"}]},
]


@pytest.mark.parametrize("row", ROWS)
def test_the_text_stays_as_it_was_typed(row):
    example = read_example(row | {"system": "Own."}, {"fixed_instruction": TEXT, "fixed_system_prompt": TEXT})
    assert [turn["content"] for turn in example.messages] == [f"{TEXT}\n\nOwn.", f"{TEXT}\n\ncat", "dog"]
    assert not example.findings
    assert read_example(row, {"fixed_system_prompt": TEXT}).prompt_turns in (None, 2)


def test_a_row_without_turns_takes_an_instruction_and_refuses_a_system_prompt():
    assert read_example({"prompt": "cat"}, {"fixed_instruction": TEXT}).prompt == f"{TEXT}\n\ncat"
    for row, name in (({"prompt": "cat"}, "fixed_system_prompt"), ({"text": "cat"}, "fixed_instruction")):
        with pytest.raises(ValueError, match="user's turn"):
            read_example(row, {name: TEXT})


@pytest.mark.parametrize("row", [*ROWS, {"question": "cat"}, {"prompt": "cat", "completion": "dog"}])
def test_an_answer_that_a_stage_has_written_replaces_the_rows_own(row):
    example = read_example(row | {TEACHERS_ANSWER: {"role": "assistant", "content": "bird"}})
    assert (example.question, example.answer) == ("cat", "bird") and len(example.messages or "ab") == 2
