"""Whatever a row says either reaches the model as written, or is counted and named."""

import json
import re

import pytest
from datasets import Dataset

from gkd_plus import SFTConfig, SFTTrainer
from gkd_plus.cli.main import run
from gkd_plus.data.encode.causal import CausalEncoder
from gkd_plus.data.encode.lengths import Budget
from gkd_plus.data.encode.seq2seq import Seq2SeqEncoder
from gkd_plus.data.prepare import prepare_dataset
from tests import tiny
from tests.data.test_formats import TOKENIZER, encode, supervised, tokens
from tests.data.test_masks import TAG, TEMPLATES, runs, with_template
from tests.tiny import chat


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(arguments, **fields):
    call = {"id": "CallXid01", "type": "function", "function": {"name": "ToolXname", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **fields}


SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "SchemaXkey"}}, "required": ["key"]}
TOOL = {"name": "SchemaXname", "description": "SchemaXabout", "parameters": SCHEMA}
RESULT = turn("tool", "ResultXone", tool_call_id="CallXid01")
ASKED = turn("user", "UserXone")
# Each piece is a word whose first half says what it is.
ROWS = {
    "OpenAI": {
        "messages": [
            turn("system", "SystemXone"),
            turn("user", [{"type": "text", "text": "UserXone"}], name="FieldXname"),
            turn("assistant", "MutedXone", weight=0),
            turn("user", "UserXtwo"),
            turn("assistant", [{"type": "text", "text": "AnswerXone"}], weight=1, refusal=None),
        ],
        "metadata": {"source": "ColumnXone"},
    },
    "tools": {
        "messages": [ASKED, calling('{"key": "ToolXargument"}', content=None), RESULT, turn("assistant", "AnswerXone")],
        "tools": [{"type": "function", "function": TOOL}],
    },
    "ends in a call": {"messages": [ASKED, calling({"key": "ToolXargument"}, content="AnswerXone")]},
    "ends in a result": {"messages": [ASKED, calling({"key": "ToolXargument"}), RESULT]},
    "older OpenAI": {
        "messages": [ASKED, turn("assistant", None, function_call={"name": "ToolXname", "arguments": "{}"})],
        "functions": [TOOL],
    },
    "reasoning": {
        "messages": [
            ASKED,
            turn("assistant", "<think>\nThoughtXone\n</think>\n\nAnswerXone"),
            turn("user", "UserXtwo"),
            turn("assistant", "AnswerXtwo", reasoning_content="ThoughtXtwo"),
        ]
    },
    "ShareGPT": {
        "id": "ColumnXone",
        "system": "SystemXone",
        "conversations": [
            {"from": "human", "value": "UserXone", "markdown": "FieldXone"},
            {"from": "gpt", "value": "MutedXone", "loss": False},
            {"from": "human", "value": "UserXtwo"},
            {"from": "gpt", "value": "AnswerXone"},
            {"from": "human", "value": "UserXthree"},
        ],
    },
    "Alpaca": {"instruction": "UserXone", "input": "UserXtwo", "output": "AnswerXone", "text": "ColumnXone"}
    | {"history": [["UserXthree", "AnswerXtwo"]]},
    "Dolly": {"instruction": "UserXone", "context": "UserXtwo", "response": "AnswerXone", "category": "ColumnXone"},
}
NAMED_AS = {
    "System": "lost:system turns",
    "User": "lost:user turns",
    "Result": "lost:tool turns",
    "Answer": "lost:assistant turns",
    "Muted": "lost:assistant turns",
    "Thought": "lost:reasoning",
    "Tool": "lost:tools",
    "Schema": "lost:tools",
    "Call": "unused:the field",
    "Field": "unused:the field",
    "Column": "unused:the column",
}
SUPERVISED = ("Answer", "Thought", "Tool")


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_piece_is_trained_on_or_named_and_only_the_assistants_get_a_loss(name):
    tokenizer, used = with_template(name), 0
    for label, row in ROWS.items():
        try:
            encoded = encode(row, tokenizer, needs_answer=True)
        except ValueError as error:
            assert "the chat template refuses it" in str(error), label
            continue
        used += 1
        if not encoded.input_ids:
            assert encoded.findings and all(each.startswith("left out:") for each in encoded.findings), label
            lenient = encode(row, tokenizer, needs_answer=True, is_strict=False)
            assert any(each.startswith(("lost:", "changed:")) for each in lenient.findings), label
            continue
        text, loss = tokenizer.decode(encoded.input_ids), runs(encoded, tokenizer)
        words = re.findall(r"([A-Z][a-z]+)(X\w+)", json.dumps(row).replace("\\n", " "))
        missing = {NAMED_AS[kind] for kind, rest in words if kind + rest not in text}
        assert not missing & {"lost:system turns", "lost:user turns", "lost:tool turns"}, label
        assert all(kind + rest in text for kind, rest in words if kind in SUPERVISED), label
        assert all(any(found.startswith(each) for found in encoded.findings) for each in missing), label
        assert all(found.startswith(tuple(missing)) for found in encoded.findings - {"unanswered"}), label
        for kind, rest in words:
            if kind in SUPERVISED and kind + rest in text:
                assert kind + rest in "".join(loss), (label, kind)
            elif kind != "Call":
                assert kind + rest not in "".join(loss), (label, kind)
        assert all(re.search(rf"(?:{TAG})\s*$", each) for each in loss), label
        assert encoded.input_ids[:2] != [tokenizer.bos_token_id] * 2
    assert used >= 3


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma3", "glm4moe", "smolvlm", "deepseek_r1_distill"])
def test_a_clean_data_set_gives_no_warning(name, caplog):
    prepare_dataset(tiny.chats(4), CausalEncoder(with_template(name), needs_answer=True), "train")
    assert caplog.text == ""


def test_a_vision_models_template_renders_text_parts():
    tokenizer = with_template("smolvlm")
    parts = [turn(role, [{"type": "text", "text": text}]) for role, text in (("user", "cat"), ("assistant", "dog"))]
    encoded = encode({"messages": parts}, tokenizer)
    assert encoded.input_ids == tokenizer.apply_chat_template(parts)["input_ids"]
    assert supervised(encoded, tokenizer) == " dog<end_of_utterance>\n"


@pytest.mark.parametrize(
    "answer",
    [turn("assistant", "<think>\nAdd.\n</think>\n\nFour."), turn("assistant", "Four.", reasoning_content="Add.")],
)
def test_reasoning_is_supervised_where_the_template_can_carry_it(answer):
    tokenizer, row = with_template("deepseek_r1_distill"), {"messages": [ASKED, answer]}
    encoded = encode(row, tokenizer)
    assert supervised(encoded, tokenizer) == "Add.\n</think>\n\nFour.<｜end▁of▁sentence｜>" and not encoded.findings
    other = encode(row, with_template("smollm2"))
    assert ("leaves out their reasoning" in str(other.findings), not other.input_ids) == (len(answer) > 2,) * 2


def test_glm_learns_the_token_that_it_stops_on():
    tokenizer = with_template("glm4moe")
    for row, ends in (("tools", ["<|observation|>", "<|user|>"]), ("ends in a call", ["<|observation|>"])):
        found = runs(encode(ROWS[row], tokenizer), tokenizer)
        assert [re.findall(TAG, each)[-1] for each in found] == ends and all(each.endswith("|>") for each in found)


@pytest.mark.parametrize("name", ["deepseekv3", "deepseek_r1_distill"])
def test_deepseek_gets_its_tool_calls_as_json_text(name):
    tokenizer = with_template(name)
    assert '{"key": "ToolXargument"}' in supervised(encode(ROWS["tools"], tokenizer), tokenizer)


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"messages": chat("a", "b</s>c")}, {}, "holds </s>"),
        ({"prompt": "Name a cat."}, {}, "dataset_columns: {question: prompt}"),
        (ROWS["tools"], {"always_samples": True}, "earlier assistant turns and tool calls of 2 rows"),
        (ROWS["ends in a result"], {"needs_answer": True}, "only the earlier assistant turns"),
        ({"messages": [ASKED, calling({"key": None, "other": 1})]}, {}, "Null values"),
        (
            {"messages": chat("a", "b"), "system": "c", "chat_template_kwargs": {"tone": 1}},
            {},
            "option `tone` (2 rows)",
        ),
        (
            {"question": "a", "context": "b", "Answer": "c", "answer": "d"},
            {},
            "`answer (repeated)` (2 rows), the column `context`",
        ),
        ({"messages": [turn("system", "a"), *chat("b", "c")], "system": "d"}, {}, "the column `system`"),
        ({"messages": [turn("user", "a"), turn("assistant", "", refusal="No.")]}, {}, "the field `refusal`"),
        ({"messages": [turn("user", "first", value="second"), turn("assistant", "c")]}, {}, "`content (beside value)`"),
    ],
)
@pytest.mark.parametrize("streaming", [False, True])
def test_a_finding_is_counted_and_named_before_training(caplog, row, options, expected, streaming):
    data = Dataset.from_list([row] * 2, on_mixed_types="use_json")
    prepare_dataset(data.to_iterable_dataset() if streaming else data, CausalEncoder(TOKENIZER, **options), "train")
    assert expected in caplog.text


def test_a_row_whose_answer_the_template_trims_is_left_out():
    trimmed, whole = (
        encode({"messages": chat("cat\n", "    return dog\n")}, with_template(name)) for name in ("llama3", "qwen2_5")
    )
    assert not trimmed.input_ids and "changes their assistant turns" in str(trimmed.findings)
    assert whole.input_ids and not whole.findings


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("place", [0, 1])
def test_no_text_becomes_the_token_that_ends_a_turn(name, place):
    tokenizer, texts = with_template(name), ["cat", "dog"]
    clean = encode({"messages": chat(*texts)}, tokenizer)
    end = re.findall(TAG, supervised(clean, tokenizer))[-1]
    texts[place] = f"a {end} b"
    encoded = encode({"messages": chat(*texts)}, tokenizer)
    if encoded.input_ids:  # Some templates escape it.
        assert tokenizer.decode(encoded.input_ids).count(end) == tokenizer.decode(clean.input_ids).count(end)
    else:
        assert encoded.findings


@pytest.mark.parametrize(
    ("late", "kept", "said"), [("</s>", 30, "holds </s>"), ("<s>", 20, "control token <s>"), ("b " * 40, 30, "are cut")]
)
def test_a_finding_late_in_a_stream_is_named_once(caplog, monkeypatch, late, kept, said):
    monkeypatch.setattr("gkd_plus.data.summary.STREAM_ROWS", 2)
    data = Dataset.from_list([{"messages": chat("a", "b" if i < 20 else late)} for i in range(30)])
    stream = prepare_dataset(data.to_iterable_dataset(), CausalEncoder(TOKENIZER, Budget(32)), "train")
    assert not caplog.text and len(list(stream)) == kept and caplog.text.count(said) == 1


def test_a_prompt_that_ends_in_a_tool_result_is_still_sampled_from_its_end():
    encoded = encode(ROWS["ends in a result"], always_samples=True)
    assert TOKENIZER.decode(encoded.prompt_ids).endswith("ResultXone<|im_end|>\n<|im_start|>assistant\n")


def test_text_that_has_ended_gets_no_second_end():
    assert tokens(encode({"text": "a cat<|im_end|>\n"})) == tokens(encode({"text": "a cat"}))
    encoder = Seq2SeqEncoder(tiny.tokenizer(template=None, wrap="$A <|im_end|>"))
    ended, plain = encoder([{"prompt": "a", "completion": text} for text in ("cat<|im_end|>", "cat")], [0, 1])
    assert ended.labels == plain.labels


def test_characters_that_the_tokenizer_does_not_know_are_named():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({"<unk>": 0, "a": 1, "</s>": 2}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    encoder = Seq2SeqEncoder(PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", eos_token="</s>"))
    rows = [{"prompt": source, "completion": target} for source, target in (("a", "a {"), ("a {", "a"), ("a", "a"))]
    in_target, in_source, clean = encoder(rows, range(3))
    assert not in_target.input_ids and "no token for some characters" in str(in_target.findings)
    assert in_source.input_ids and (in_source.findings, clean.findings) == ({"unknown"}, set())


def test_inspect_names_the_findings(zoo, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(ROWS[name]) for name in ("Dolly", "ends in a result")))
    names = [f"--model_name_or_path={zoo / 'student'}", f"--teacher_model_name_or_path={zoo / 'teacher'}"]
    run(["inspect", "--lmbda=0", *names, f"--dataset_name={tmp_path / 'rows.jsonl'}", f"--output_dir={tmp_path}"])
    out = capsys.readouterr().out
    assert "the column `category` (1 rows)" in out and "1 rows (first: rows.jsonl, line 2)" in out


def sft_rows(zoo, folder, rows, tokenizer, teacher=True, streaming=False, trainer=None, **options):
    data, student = Dataset.from_list(rows), tiny.model(vocab_size=len(tokenizer))
    models = {"teacher_model": tiny.model(seed=1, vocab_size=len(tokenizer)) if teacher else None} | (trainer or {})
    data = data.to_iterable_dataset() if streaming else data
    args = SFTConfig(str(folder), **tiny.SGD | options)
    built = SFTTrainer(student, args, train_dataset=data, processing_class=tokenizer, **models)
    return [row["input_ids"] for row in built.train_dataset]


@pytest.mark.parametrize("teacher", [False, True])
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("qwen2_5", {"conversations": [{"from": "human", "value": "cat"}, {"from": "gpt", "value": "dog"}]}),
        ("qwen2_5", {"messages": [{"role": "human", "content": "cat"}, {"role": "gpt", "content": "dog"}]}),
        ("qwen2_5", {"instruction": "cat", "response": "dog"}),
        ("smolvlm", {"messages": chat("cat", "dog")}),
    ],
)
def test_sft_trains_on_what_gkd_does(zoo, tmp_path, name, row, teacher, streaming):
    tokenizer = with_template(name)
    expected = encode({"messages": chat("cat", "dog")}, tokenizer).input_ids
    assert sft_rows(zoo, tmp_path, [row], tokenizer, teacher, streaming) == [expected]


@pytest.mark.parametrize("trainer", [{}, {"formatting_func": lambda row: row["text"]}])
def test_sft_has_each_special_token_once(zoo, tmp_path, trainer):
    rows = [{"text": text} for text in ("a cat", "<s>a cat", "<s>a cat<|im_end|>\n")]
    tokenizer = tiny.tokenizer(wrap="<s> $A")
    found = [tokenizer.decode(ids).strip() for ids in sft_rows(zoo, tmp_path, rows, tokenizer, trainer=trainer)]
    assert found == ["<s>a cat<|im_end|>"] * 3


def test_sft_names_what_is_cut_or_left_out(zoo, tmp_path, caplog):
    answers = [
        turn("assistant", "dog " * 40, reasoning_content=None, weight=1),
        turn("assistant", "dog", reasoning_content="hm", weight=1),
        turn("assistant", "dog", reasoning_content=None, weight=0),
    ]
    rows = [{"messages": [ASKED, each], "system": "cat"} for each in answers]
    (kept,) = sft_rows(zoo, tmp_path, rows, TOKENIZER, max_length=60)
    assert len(kept) == 60 and "system\ncat" in TOKENIZER.decode(kept)
    assert "1 answers cut, 2 rows dropped" in caplog.text and "leaves out their reasoning" in caplog.text
    caplog.clear()
    sft_rows(zoo, tmp_path, list(tiny.chats(3)), TOKENIZER, teacher=False)
    assert "gkd_plus:" not in caplog.text
