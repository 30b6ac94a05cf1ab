"""Loss masks and cuts, over every chat template that TRL ships."""

import copy
import re
from functools import cache
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from gkd_plus.data.encode.causal import CausalEncoder
from gkd_plus.data.encode.chat import Chat
from gkd_plus.data.encode.dialect import dialect_of
from gkd_plus.data.encode.lengths import Budget
from gkd_plus.data.prepare import prepare_dataset
from tests import tiny
from tests.data.test_formats import SYSTEM, TOKENIZER, encode, supervised
from tests.tiny import chat

TEMPLATES = {
    path.stem: path.read_text() for path in sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))
}
TAG = r"<[^<>\s'\"{}%]{1,40}>|\[/?[A-Z_]{2,30}\]"


@cache
def with_template(name):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.chat_template = TEMPLATES[name]
    tokenizer.add_tokens(sorted(set(re.findall(TAG, TEMPLATES[name]))))
    return tokenizer


def runs(encoded, tokenizer):
    text = "".join(
        tokenizer.decode([i]) if y != -100 else "\0" for i, y in zip(encoded.input_ids, encoded.labels, strict=True)
    )
    return [run for run in text.split("\0") if run]


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_and_its_end_are_supervised_and_nothing_else(name):
    tokenizer = with_template(name)
    messages = chat("Query1", "Reply1", "Query2", "Reply2", "Query3", "Reply3")
    found = runs(encode({"messages": messages}, tokenizer), tokenizer)
    assert len(found) == 3
    for number, run in enumerate(found, 1):
        before, _, after = run.partition(f"Reply{number}")
        assert f"Reply{number}" in run and "Query" not in run and "assistant\n" not in before
        # The token that ends the turn, and no word of the next header.
        assert re.search(TAG, after) and not re.search(r"\w", re.sub(TAG, "", after))
    assert runs(encode({"messages": messages}, tokenizer, loss_on="last_turn"), tokenizer) == found[-1:]


@pytest.mark.parametrize("name", TEMPLATES)
def test_tool_calls_and_reasoning_are_supervised_and_tool_results_are_not(name):
    tokenizer = with_template(name)
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "paint", "arguments": {"colour": "Argument"}}}
    thought = {"reasoning_content": "Thought", "thinking": "Thought"}
    messages = [
        *chat("Query1"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "paint", "tool_call_id": "abcdefghi", "content": "Result"},
        {"role": "assistant", "content": "Reply1"} | thought,
        *chat("Query2"),
        {"role": "assistant", "content": "Reply2"} | thought,
    ]
    try:
        encoded = encode({"messages": messages}, tokenizer)
    except ValueError as error:
        assert "the chat template refuses it" in str(error)
        with pytest.raises(Exception, match=re.escape(str(error.args[0]).split("(", 1)[1][:20])):
            tokenizer.apply_chat_template(dialect_of(tokenizer).adapted(messages), tokenize=False)
        return
    text, loss = tokenizer.decode(encoded.input_ids), supervised(encoded, tokenizer)
    for word in ("Argument", "Thought", "Reply1", "Reply2"):
        assert loss.count(word) == text.count(word)
    assert "Result" not in loss and "Query" not in loss


@pytest.mark.parametrize("answer", ["<tool> use", "the cat", "<think>\nhm</think>the cat"])
def test_generation_prompt_that_is_no_prefix_of_the_text(answer):
    tokenizer = tiny.tokenizer(
        template=tiny.CHATML.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
    )
    encoded = encode({"messages": chat("a", answer, "b", answer)}, tokenizer)
    assert runs(encoded, tokenizer) == [answer.removeprefix("<think>\n") + "<|im_end|>\n"] * 2
    assert tokenizer.decode(encoded.prompt_ids).endswith("assistant\n<think>\n")


def test_template_options_reach_the_template():
    tokenizer = with_template("qwen3")
    rows = ({"prompt": chat("cat"), "chat_template_kwargs": {"enable_thinking": flag}} for flag in (False, True))
    assert ["</think>" in tokenizer.decode(encode(row, tokenizer).prompt_ids) for row in rows] == [True, False]


texts = st.lists(st.sampled_from([*tiny.WORDS, "é猫", "user", "assistant", "\n", "{x}", "<b>"]), max_size=30).map(
    lambda w: " ".join(["a", *w, "z"])
)
conversations = st.lists(st.tuples(texts, texts), min_size=1, max_size=4).map(lambda pairs: chat(*sum(pairs, ())))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(conversations, st.sampled_from(["qwen3", "llama3", "gemma3", "smollm2", "phi3"]))
def test_masks_equal_trls_generation_markers(messages, name):
    tokenizer = with_template(name)
    marked = tokenizer.apply_chat_template(
        messages, chat_template=TEMPLATES[f"{name}_training"], return_assistant_tokens_mask=True
    )
    expected = tokenizer.decode([i for i, on in zip(marked["input_ids"], marked["assistant_masks"], strict=True) if on])

    def words(text):
        return re.sub(r"</?think>", "", text).removesuffix("<|im_end|>" if name == "phi3" else "").split()

    assert "".join(words(supervised(encode({"messages": messages}, tokenizer), tokenizer))) == "".join(words(expected))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(conversations, st.integers(70, 160), st.sampled_from([0, 16]))
def test_cuts_keep_the_budget_the_structure_and_the_start_of_the_answer(messages, total, new_tokens):
    messages = [SYSTEM, *messages]
    encoded, whole = (
        encode({"messages": messages}, budget=b, loss_on="last_turn")
        for b in (Budget(total, None, new_tokens), Budget())
    )
    assert len(encoded.input_ids) <= total and len(encoded.prompt_ids) + new_tokens <= total
    turn = r"<\|im_start\|>(system|user|assistant)\n((?!<\|im).)+<\|im_end\|>\n"
    assert re.fullmatch(
        rf"(?=<\|im_start\|>system)({turn})+<\|im_start\|>assistant\n", TOKENIZER.decode(encoded.prompt_ids), re.S
    )
    answer, full = ([y for y in row.labels if y != -100] for row in (encoded, whole))
    assert answer and answer == full[: len(answer)] and encoded.cut_answer == (answer != full)
    assert encoded.cut_prompt == (encoded.prompt_ids != whole.prompt_ids)


def test_cut_and_dropped_rows_are_counted(caplog):
    rows = [chat("cat", "dog"), chat("cat", "dog " * 99), chat("cat " * 99, "dog"), [SYSTEM] * 20 + chat("cat", "dog")]
    data = Dataset.from_list([{"messages": row} for row in rows])
    prepared = prepare_dataset(data, CausalEncoder(TOKENIZER, Budget(48)), "train")
    assert "4 rows, 1 prompts cut, 1 answers cut, 1 rows dropped" in caplog.text
    assert len(prepared) == 3 and prepared[1]["input_ids"][-1] != TOKENIZER.eos_token_id


@pytest.mark.parametrize(("name", "lost"), [("smollm2", True), ("qwen3", False)])
def test_a_template_that_drops_tools_is_reported(caplog, name, lost):
    tool = {"type": "function", "function": {"name": "paint", "arguments": {"colour": "red"}}}
    rows = [
        {"messages": chat("cat", "dog"), "tools": [tool]},
        {"messages": [*chat("cat"), {"role": "assistant", "content": "", "tool_calls": [tool]}], "tools": None},
        {"messages": chat("cat", "dog"), "tools": None},
    ]
    assert len(prepare_dataset(rows, CausalEncoder(with_template(name)), "train")) == 3 - lost
    assert ("leaves out their tool calls" in caplog.text, "tools or tool calls of 1 rows" in caplog.text) == (
        lost,
        lost,
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_long_conversation_gets_the_same_masks_from_a_bounded_number_of_turns(name, monkeypatch):
    tokenizer, rendered, render = with_template(name), [], Chat.render
    monkeypatch.setattr(
        Chat, "render", lambda self, turns, *a, **k: rendered.append(len(turns)) or render(self, turns, *a, **k)
    )
    row = {"messages": chat(*(text for pair in tiny.pairs(24) for text in pair))}
    quick = encode(row, tokenizer)
    assert sum(rendered) < 12 * 48
    monkeypatch.setattr("gkd_plus.data.encode.chat._FEW_ANSWERS", 100)
    assert quick.labels == encode(row, tokenizer).labels
