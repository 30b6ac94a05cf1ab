import json

import pytest
from datasets import Dataset, DatasetDict

from gkd_plus import AlignmentCollator
from gkd_plus.data.encode.causal import CausalEncoder
from gkd_plus.data.formats import MAX_ROW_SIZE, MAX_TURNS
from gkd_plus.data.prepare import prepare_dataset
from gkd_plus.data.sources import load_source
from tests import tiny
from tests.tiny import chat

TOKENIZER = tiny.tokenizer()
SYSTEM = {"role": "system", "content": "be brief"}


def encode(row, tokenizer=TOKENIZER, **options):
    return CausalEncoder(tokenizer, **options)([row], [0])[0]


def supervised(encoded, tokenizer=TOKENIZER):
    return tokenizer.decode([label for label in encoded.labels if label != -100])


def tokens(encoded):
    return encoded.input_ids, encoded.labels, encoded.prompt_ids


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "red\n\ncat"}, {"from": "gpt", "value": "7"}]},
        {"prompt": chat("red\n\ncat"), "completion": chat("", "7")[1:]},
        {"prompt": "red\n\ncat", "completion": chat("", "7")[1:]},
        {"instruction": "red", "input": "cat", "output": "7"},
        {"instruction": "red\n\ncat", "input": "", "output": "7", "text": "stray"},
        {" Question": "red\n\ncat", "ANSWER": 7, "id": 3, "messages": None},
        {"messages": json.dumps(chat("red\n\ncat", "7")), "prompt": "ignored"},
        {
            "messages": [
                {"role": "User", "content": [{"type": "text", "text": "red\n\ncat"}]},
                {"role": "assistant", "content": "7", "tool_calls": None},
            ]
        },
    ],
)
def test_same_content_gives_the_same_tokens_and_mask(row):
    expected = encode({"messages": chat("red\n\ncat", "7")})
    assert tokens(encode(row)) == tokens(expected) and supervised(expected) == "7<|im_end|>\n"


def test_pre_tokenized_rows_in_each_spelling():
    expected = encode({"messages": chat("cat", "dog")})
    ids, mask = expected.input_ids, [int(label != -100) for label in expected.labels]
    padded = {"input_ids": [0, *ids], "labels": [-100, *expected.labels], "attention_mask": [0] + [1] * len(ids)}
    for row in (padded, {"input_ids": ids, "completion_mask": mask}, {"input_ids": ids, "assistant_masks": mask}):
        assert tokens(encode(row)) == tokens(expected)


def test_mapped_columns_win_and_braces_in_the_data_stay_text():
    columns = {"question": "{Context}: {question}", "answer": "gold"}
    row = {"context": "{gold}", "question": "cat", "gold": "dog", "messages": chat("a", "b")}
    assert tokens(encode(row, columns=columns)) == tokens(encode({"messages": chat("{gold}: cat", "dog")}))


@pytest.mark.parametrize(("prompt", "completion"), [("the red", " cat"), ("the red ", "cat"), ("the red c", "at")])
def test_strings_get_no_template_and_the_whole_completion_is_supervised(prompt, completion):
    encoded = encode({"prompt": prompt, "completion": completion})
    assert TOKENIZER.decode(encoded.input_ids) == "the red cat<|im_end|>" and supervised(encoded) == " cat<|im_end|>"
    assert TOKENIZER.decode(encoded.prompt_ids) == prompt


def test_plain_text_is_all_supervised_and_its_first_half_is_the_prompt():
    encoded = encode({"body": "the red cat runs"}, text_field="body")
    assert encoded.labels[1:] == encoded.input_ids[1:] and encoded.input_ids[-1] == TOKENIZER.eos_token_id
    assert encoded.prompt_ids == encoded.input_ids[: len(encoded.input_ids) // 2]


@pytest.mark.parametrize(
    "row", [{"text": "cat"}, {"text": "<s>cat"}, {"messages": chat("dog", "cat")}, {"prompt": "a", "completion": "cat"}]
)
@pytest.mark.parametrize("pad", [None, "<|im_end|>"])
def test_bos_once_and_eos_supervised_without_a_template_or_a_pad_token(row, pad):
    tokenizer = tiny.tokenizer(template=None, wrap="<s> $A", pad_token=pad)
    batch = AlignmentCollator(tokenizer)([row, {"text": "a long row " * 9}])
    ids, labels = batch["input_ids"][0].tolist(), [y for y in batch["labels"][0].tolist() if y != -100]
    assert ids[0] == 1 and ids.count(1) == 1 and tokenizer.decode(labels) == "cat<|im_end|>"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": chat("cat")},
        {"prompt": "cat"},
        {"messages": [SYSTEM, *chat("cat")]},
        {"messages": chat("cat", "")},
        {"question": "cat", "answer": None},
    ],
)
def test_prompt_only_rows(row):
    assert supervised(encode(row)) == "" and "cat" in TOKENIZER.decode(encode(row).prompt_ids)
    with pytest.raises(ValueError, match="lmbda=1.*seq_kd"):
        encode(row, needs_answer=True)


def test_tools_and_every_assistant_turn():
    tool = {"type": "function", "function": {"name": "paint", "description": "Paints a house."}}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "paint", "arguments": '{"colour": "red"}'}}]}
    messages = [
        *chat("question"),
        call,
        {"role": "tool", "content": "result"},
        *chat("", "first", "again", "second")[1:],
    ]
    encoded = encode({"messages": messages, "tools": json.dumps([tool])})
    assert "Paints a house." in TOKENIZER.decode(encoded.prompt_ids)
    call_text = '[{"function": {"name": "paint", "arguments": {"colour": "red"}}}]'
    assert supervised(encoded) == f"{call_text}<|im_end|>\nfirst<|im_end|>\nsecond<|im_end|>\n"
    assert supervised(encode({"messages": messages}, loss_on="last_turn")) == "second<|im_end|>\n"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"query": "cat"}, "dataset_columns"),
        ({"messages": "cat"}, "not valid JSON"),
        ({"messages": [{"role": "robot", "content": "cat"}]}, "turn 1"),
        ({"messages": [{"role": "user", "text": "cat"}]}, "`content`"),
        ({"messages": chat("", "cat")[1:]}, "no prompt"),
        ({"question": "cat", "answer": {"text": "dog"}}, "`answer` must be text"),
        ({"input_ids": [5, 6], "labels": [6]}, "as long as"),
        ({"input_ids": [5, 9999]}, "id 9999"),
        ({"text": "cat \ud800"}, "surrogates"),
        ({"text": "a" * (MAX_ROW_SIZE + 1)}, "the limit is"),
        ({"messages": chat(*"a" * (MAX_TURNS + 2))}, "the limit is"),
    ],
)
def test_bad_rows_are_named(row, message):
    with pytest.raises(ValueError, match=f"row 41 of the train set.*{message}"):
        CausalEncoder(TOKENIZER, vocab=tiny.VOCAB)([{"text": "a cat"}, row], [40, 41], "train set")


def test_collator_pads_right_for_scoring_and_left_for_sampling():
    collator = AlignmentCollator(tiny.tokenizer(padding_side="left"))
    batch = collator.from_completions([[5], [6, 7]], [[8, 2], [9, 9, 2]])
    assert batch["input_ids"].tolist() == [[5, 8, 2, 0, 0], [6, 7, 9, 9, 2]]
    assert batch["labels"].tolist() == [[-100, 8, 2, -100, -100], [-100, -100, 9, 9, 2]]
    assert batch["prompts"].tolist() == [[0, 5], [6, 7]] and batch["prompt_attention_mask"].tolist() == [[0, 1], [1, 1]]


ROWS = [{"question": 'a "café", then;\nNA', "answer": "007"}, {"question": "cat", "answer": "null"}]
JSONL = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
CSV = 'question,answer\n"a ""café"", then;\nNA",007\ncat,null\n'
FILES = {
    "clean.jsonl": JSONL.encode(),
    "windows.JSONL": ("\n" + JSONL + "\n\n{}\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "notepad.jsonl": JSONL.encode("utf-16"),
    "lines.json": JSONL.encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "array.jsonl": json.dumps(ROWS).encode(),
    "wrapped.json": json.dumps({"data": ROWS}).encode(),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "clean.csv": CSV.encode(),
    "excel.csv": 'sep=;\n;;\nQuestion ;ANSWER;\n"a ""café"", then;\nNA";007;\n;;\ncat;null;\n'.replace(
        "\n", "\r\n"
    ).encode("utf-8-sig"),
    "tabs.tsv": 'id\tquestion\tanswer\n1\t"a ""café"", then;\nNA"\t007\n\n2\tcat\tnull'.encode("utf-16"),
}


def prepared(source, streaming=False):
    dataset = prepare_dataset(
        load_source(str(source), "train", streaming=streaming), CausalEncoder(TOKENIZER, needs_answer=True), "train"
    )
    return [(row["input_ids"], row["labels"], row["prompt_ids"]) for row in dataset]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", [*FILES, "table.parquet", "saved", "saved_splits"])
def test_files_as_people_save_them(tmp_path, name, streaming):
    table = Dataset.from_list(ROWS)
    writers = {
        "table.parquet": table.to_parquet,
        "saved": table.save_to_disk,
        "saved_splits": DatasetDict(train=table).save_to_disk,
    }
    writers.get(name, lambda path: path.write_bytes(FILES[name]))(tmp_path / name)
    assert prepared(tmp_path / name, streaming) == [tokens(encode(row)) for row in ROWS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n\n{"question": "cat",\n', "a.jsonl, line 4: not valid JSON"),
        ("a.jsonl", JSONL + '\n\n{"question": "cat", "answer": null}', "a.jsonl, line 4.*no answer"),
        ("a.jsonl", '"cat"', "line 1: a row must be an object"),
        ("a.jsonl", "\n\n", "no rows"),
        ("a.csv", CSV + "a,b,c\n", "line 5: 3 cells"),
        ("a.csv", CSV + '"a,b\n', "line 5.*quote"),
        ("a.csv", "My data\nof March\nin,out\na,b", "title"),
        ("a.csv", "question,Question\na,b", "repeats"),
        ("a.csv", CSV.encode("cp1252"), "UTF-8"),
        ("a.xlsx", "", "Save the data as"),
    ],
)
def test_broken_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=message):
        prepared(tmp_path / name)


def test_an_edited_file_is_read_again(tmp_path):
    for count in (1, 2):
        (tmp_path / "a.jsonl").write_text('{"text": "a cat"}\n' * count)
        assert len(prepared(tmp_path / "a.jsonl")) == count
