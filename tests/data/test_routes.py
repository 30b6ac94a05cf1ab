"""A file gives the same rows however it is reached."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from trl import DatasetMixtureConfig

from gkd_plus.data.encode.causal import CausalEncoder
from gkd_plus.data.encode.encoder import Encoder
from gkd_plus.data.encode.lengths import Budget
from gkd_plus.data.formats import cells_of, read_example
from gkd_plus.data.mixture import load_mixture
from gkd_plus.data.parsing.csv_rows import csv_rows
from gkd_plus.data.parsing.json_rows import json_rows
from gkd_plus.data.prepare import prepare_dataset, rows_at_once
from gkd_plus.data.sources import has_splits, load_source
from tests.data.test_formats import TOKENIZER

ANSWERS = ["007", "1.10", "NA", "1e5", "true"]
CSV = "question,answer\n" + "".join(f"Which?,{answer}\n" for answer in ANSWERS)
OBJECTS = [f'{{"question": "Which?", "answer": {json.dumps(a) if a in ("007", "NA") else a}}}' for a in ANSWERS]
JSONL, ARRAY = "\n".join(OBJECTS), f"[{', '.join(OBJECTS)}]"
FILES = {
    "a.csv": CSV.encode(),
    "a.jsonl": JSONL.encode(),
    "a.csv.gz": gzip.compress(CSV.encode("utf-16")),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.json.xz": lzma.compress(ARRAY.encode()),
    "titled.csv": f"Support answers,\n,\n{CSV}".encode(),
    "fenced.csv": f"```csv\n{CSV}```\n".encode(),
    "headed.csv": f"Export, of March\n{CSV}".encode(),
    "wrapped.json": f'{{"version": 1.25, "train": {ARRAY}, "tags": ["a"]}}'.encode(),
    "data[1].jsonl": JSONL.encode(),
}


def answers(dataset):
    return [read_example(row).messages[-1]["content"] for row in dataset]


def mixture(*parts, streaming=False):
    return load_mixture(DatasetMixtureConfig(datasets=list(parts)).datasets, streaming)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", [*FILES, "data[1].parquet"])
def test_every_route_gives_the_answers_as_typed(tmp_path, name, streaming, caplog):
    path = tmp_path / "set[a]" / name
    path.parent.mkdir()
    if name in FILES:
        path.write_bytes(FILES[name])
    else:
        with path.open("wb") as file:
            Dataset.from_list([{"question": "Which?", "answer": answer} for answer in ANSWERS]).to_parquet(file)
    for source in (path, path.parent):
        assert answers(load_source(str(source), "train", streaming=streaming)) == ANSWERS
    parts = [{"path": str(path)}, {"path": str(path.parent)}, {"path": "csv", "data_files": str(path)}]
    assert answers(mixture(*parts, streaming=streaming)) == ANSWERS * 3 and not caplog.text


@pytest.mark.parametrize("cell", ["Name the parts: input, output, text", "Fill in:\ninput, output\nand go on"])
def test_a_cell_that_lists_known_names_is_no_header(tmp_path, cell):
    (tmp_path / "a.csv").write_text(f'asked,said\n"{cell}",ok\n')
    assert [cells_of(row) for row in load_source(str(tmp_path / "a.csv"), "train")] == [{"asked": cell, "said": "ok"}]


def test_each_file_of_a_folder_is_read_or_named(tmp_path, caplog):
    files = {
        "train.csv": CSV,
        "train-2.jsonl": OBJECTS[0],
        "test.json": ARRAY,
        "extra.jsonl": JSONL,
        "README.md": "Rows",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert sorted(answers(load_source(str(tmp_path), "train"))) == sorted([*ANSWERS, "007"])
    assert answers(load_source(str(tmp_path), "test")) == ANSWERS and load_source(str(tmp_path), "validation") is None
    assert caplog.text.count("are not read, such as ['extra.jsonl']") == 1


def test_a_json_file_may_hold_splits(tmp_path):
    path = tmp_path / "rows.json"
    path.write_text(f'{{"test": [{OBJECTS[0]}], "train": {ARRAY}}}')
    assert has_splits(str(path)) and [len(load_source(str(path), split)) for split in ("train", "test")] == [5, 1]


def test_a_mixture_keeps_trls_columns_slices_and_fractions(tmp_path):
    (tmp_path / "a.csv").write_text(CSV)
    (tmp_path / "b.jsonl").write_text(JSONL.replace("{", '{"messages": [], "system": "Stray", '))
    first = {"path": "csv", "data_files": str(tmp_path / "*.csv"), "split": "train[1:]", "fraction": 2}
    second = {"path": "json", "data_files": {"train": str(tmp_path / "b.jsonl")}, "columns": ["question", "answer"]}
    mixed = mixture(first, second | {"fraction": 1})
    assert answers(mixed) == [*ANSWERS[1:], *ANSWERS[:2]] and all(len(read_example(row).messages) == 2 for row in mixed)


VALUES = st.recursive(
    st.floats(allow_nan=False) | st.text('a "\\\n[}') | st.booleans(), lambda x: st.lists(x, max_size=3)
)


@settings(derandomize=True, deadline=None)
@given(st.lists(VALUES, min_size=1, max_size=4), st.sampled_from([None, 1]), st.booleans())
def test_json_is_read_alike_however_it_is_laid_out(values, indent, wrapped):
    rows = [{"id": number, "value": value} for number, value in enumerate(values)]
    text = json.dumps({"size": 1234.5e-9, "rows": rows}, indent=indent)
    text = text if wrapped else "\n".join(json.dumps(row, indent=indent) for row in rows)
    assert [json.loads(row) for _, row in json_rows(io.StringIO(text), "a", "rows" if wrapped else None)] == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", f'{OBJECTS[0]}\n{{"text": "a", "x": {"[" * 600}{"]" * 600}}}', "a.jsonl, line 2.*100 levels"),
        ("a.jsonl", f'{OBJECTS[0]}\n{{"text": "a", "x": {"[" * 90000}', "a.jsonl, line 2.*100 levels"),
        ("a.csv", f"messages\n{'[' * 5000}", "a.csv, line 2.*100 levels"),
        ("a.json", ARRAY[:-1], "a.json, line 1.*ends before"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode() * 9)[:-20], "a.jsonl.gz.*damaged"),
        ("a.jsonl.gz", JSONL, "a.jsonl.gz.*damaged"),
    ],
    ids=range(6),
)
def test_input_past_a_limit_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=message):
        prepare_dataset(load_source(str(tmp_path / name), "train"), CausalEncoder(TOKENIZER), "train")


def test_an_endless_row_is_refused_without_being_read_to_its_end(monkeypatch, tmp_path):
    monkeypatch.setattr("gkd_plus.data.files.MAX_TEXT", 100_000)
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "' + b"a" * 300_000 + b"\xff")  # Its end is not even text.
    with pytest.raises(ValueError, match="line 1: far above the limit"):
        load_source(str(tmp_path / "a.jsonl"), "train")


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from([["question", "answer"], ["in", "out"], ["anchor", "positive", "negative"]]),
    st.lists(st.sampled_from(["question", "input", "answer", "a, b", "a;b", "x\ny", '"', "|"]), min_size=6, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(["", "Fruit\n", "Fruit, March\n\n", "\nFruit{0}{0}\n{0}\n"]),
)
def test_no_row_of_a_csv_file_is_taken_for_its_header(header, cells, delimiter, title):
    rows = [dict(zip(header, cells[at:], strict=False)) for at in range(0, 6, len(header))]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([header, *map(dict.values, rows)])
    found = csv_rows(io.StringIO(title.format(delimiter) + file.getvalue()), "a.csv", ",")
    assert [json.loads(row) for _, row in found] == [row for row in rows if list(row.values()) != header]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'question\tanswer\na\t"To be\nb\tc\nd\t6 feet 2"\n', "line 2.*quotation mark"),
        ("a.csv", "prompt,completion\n\"[{'role': 'user', 'content': 'a'}]\",b\n", "line 2.*as Python prints"),
    ],
)
def test_a_file_that_could_be_read_two_ways_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        prepare_dataset(load_source(str(tmp_path / name), "train"), CausalEncoder(TOKENIZER), "train")


def test_a_null_in_a_files_tool_call_is_kept(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {"a": None}}}]}
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "cat"}, call]}))
    (row,) = prepare_dataset(load_source(str(tmp_path / "a.jsonl"), "train"), CausalEncoder(TOKENIZER), "train")
    assert '{"a": null}' in TOKENIZER.decode(row["input_ids"]) and not row["gkd_plus_findings"]


def test_batches_are_bounded_by_bytes_and_not_by_rows(monkeypatch):
    monkeypatch.setattr("gkd_plus.data.encode.encoder._TOKENIZED_AT_ONCE", 5000)
    monkeypatch.setattr("gkd_plus.data.prepare._BATCH_BYTES", 20_000)
    data, sizes = Dataset.from_list([{"text": "a cat"}] * 300 + [{"text": "a dog " * 500}] * 212), []
    tokenize = Encoder.tokenize
    monkeypatch.setattr(
        Encoder, "tokenize", lambda self, texts: sizes.append(len("".join(texts))) or tokenize(self, texts)
    )
    assert len(prepare_dataset(data, CausalEncoder(TOKENIZER, Budget(32)), "train")) == 512
    assert max(sizes) <= 5000 + 3000 and rows_at_once(data) * 3000 < 2 * 20_000


@pytest.mark.parametrize(
    ("text", "name"), [(",Frage\n0,what\n1,who\n", "Frage"), ("Sentence\nGood; very good\nBad\n", "Sentence")]
)
def test_a_header_with_one_name_is_no_title(text, name):
    assert [name in json.loads(row) for _, row in csv_rows(io.StringIO(text), "a.csv", ",")] == [True, True]
