"""Over pairs of TRL's templates, a model reads what its own template makes of the other's turn."""

import json
import re
from functools import cache

import pytest

from gkd_plus.alignment.retelling import Retelling, Turn
from gkd_plus.alignment.translation import Translator, Voice
from gkd_plus.alignment.vocabulary import Vocabulary
from gkd_plus.data.messages import RowError
from tests.data.test_formats import encode
from tests.data.test_masks import TAG, TEMPLATES, with_template

CALL = {"type": "function", "function": {"name": "lookup", "arguments": {"city": "green valley"}}}
TURNS = {
    "content": ({"content": "dog bird"}, ["dog bird"]),
    "reasoning": ({"content": "dog bird", "reasoning_content": "river tree"}, ["river tree", "dog bird"]),
    "call": ({"content": "", "tool_calls": [CALL]}, ["green valley"]),
    "both": ({"content": "", "reasoning_content": "river tree", "tool_calls": [CALL]}, ["river tree", "green valley"]),
}


@cache
def own_turn(name, kind):
    """The context and the turn as the template writes them, or None if it has no place for some of the turn."""
    tokenizer, (turn, texts) = with_template(name), TURNS[kind]
    try:
        row = encode({"messages": [{"role": "user", "content": "cat"}, {"role": "assistant", **turn}]}, tokenizer)
    except (RowError, ValueError):
        return None
    start = next((n for n, label in enumerate(row.labels) if label != -100), 0)
    ids = [label for label in row.labels if label != -100]
    is_whole = all(text in tokenizer.decode(ids) for text in texts)
    return (row.prompt_ids, Turn(ids, row.input_ids[:start])) if is_whole else None


@cache
def voice(name):
    tokenizer = with_template(name)
    ends = [re.findall(TAG, tokenizer.decode(own[1].ids))[-1:] for kind in TURNS if (own := own_turn(name, kind))]
    stops = [tokenizer.convert_tokens_to_ids(tag) for (tag,) in filter(None, ends) if not re.search("tool.call", tag)]
    return Voice.of(Vocabulary(tokenizer, len(tokenizer), [*stops, tokenizer.eos_token_id], name), tokenizer, name)


@cache
def distinct():
    """One template for each way to write the turns."""
    ways = {}
    for name in TEMPLATES:
        turns = [
            own and with_template(name).decode(own[0][-4:] + own[1].ids) for own in (own_turn(name, k) for k in TURNS)
        ]
        if "training" not in name and turns[0]:
            ways.setdefault(tuple(turns), name)
    return list(ways.values())


def squeezed(name, ids):
    """From the question through the stop token, without whitespace or an empty block of reasoning."""
    text = with_template(name).decode(ids).rpartition("cat")[2]
    return re.sub(
        r"<think></think>|(?<=assistant\|>)</think>|<\|channel>thought<channel\|>", "", re.sub(r"\s", "", text)
    )


def can_parse(name, kind):
    """Calls are parsed by TRL, which does not know every template."""
    turn = own_turn(name, kind)[1]
    return "tool_calls" not in TURNS[kind][0] or "tool_calls" in voice(name).turns.parsed(
        turn.ids, [], turn.context, None
    )


@pytest.mark.parametrize("kind", TURNS)
@pytest.mark.parametrize("sampled", [False, True])
def test_a_turn_is_read_as_the_readers_template_writes_it_and_its_text_is_linked(kind, sampled):
    names, wrong = [name for name in distinct() if own_turn(name, kind)], []
    # DeepSeek-R1's template does not end a turn that has a call.
    names = [name for name in names if set(own_turn(name, kind)[1].ids) & set(voice(name).vocabulary.stops)]
    writers = [name for name in names if not sampled or can_parse(name, kind)]
    assert len(writers) >= 8
    for ours in writers:
        for theirs in names:
            (_, turn), (prompt, wanted) = own_turn(ours, kind), own_turn(theirs, kind)
            retell = Retelling(Translator(voice(ours), voice(theirs)), {})
            closing = wanted.ids[voice(theirs).end_of(wanted.ids) :]
            context, told = retell(turn, prompt) if sampled else retell(turn, wanted.context, closing, wanted.ids)
            read, right = squeezed(theirs, context + told.ids), squeezed(theirs, wanted.context + wanted.ids)
            linked = "".join(with_template(ours).decode(turn.ids[x.source.start : x.source.stop]) for x in told.links)
            # Where only one of the two writes a space before it, the first word is not the same text.
            texts = [text.split()[-1] if voice(ours).space != voice(theirs).space else text for text in TURNS[kind][1]]
            if read != right or not all(text in linked for text in texts):
                wrong.append((ours, theirs, read, right, linked))
    assert not wrong


@pytest.mark.parametrize("ours", ["gptoss", "gemma4_v10", "qwen3", "qwen3_5_think"])
def test_a_sample_that_is_cut_off_in_its_reasoning_does_not_end(ours):
    _, turn = own_turn(ours, "reasoning")
    decode = with_template(ours).decode
    cut = next(turn.ids[:n] for n in range(len(turn.ids)) if decode(turn.ids[:n]).endswith("river tree"))
    for theirs in filter(lambda name: own_turn(name, "reasoning"), distinct()):
        context, told = Retelling(Translator(voice(ours), voice(theirs)), {})(
            Turn(cut, turn.context), own_turn(theirs, "reasoning")[0]
        )
        wanted = own_turn(theirs, "reasoning")[1]
        read = squeezed(theirs, context + told.ids)
        assert read.endswith("rivertree") and squeezed(theirs, wanted.context + wanted.ids).startswith(read), theirs


@pytest.mark.parametrize(("student", "thinks"), [("qwen3_5_think", True), ("gptoss", True), ("qwen3_5_nothink", False)])
def test_a_teachers_turn_follows_the_students_prompt_in_the_students_syntax(student, thinks):
    prompt, wanted = own_turn(student, "both" if thinks else "call")
    ids = Retelling(Translator(voice("gemma4"), voice(student)), {}).after(prompt, own_turn("gemma4", "both")[1])
    assert squeezed(student, prompt + ids) == squeezed(student, wanted.context + wanted.ids)


def retold(text, theirs):
    """What that template's model reads of a Qwen3 sample, and the share of the sample's own tokens that is linked."""
    tokenizer = with_template("qwen3")
    turn = Turn([*tokenizer.encode(text, add_special_tokens=False), voice("qwen3").stop], own_turn("qwen3", "call")[0])
    _, told = Retelling(Translator(voice("qwen3"), voice(theirs)), {})(turn, own_turn(theirs, "content")[0])
    share = sum(len(link.source) for link in told.links) / (len(turn.ids) - told.of_template)
    return with_template(theirs).decode(told.ids), share


def test_no_part_is_lost_because_another_has_its_words():
    call = f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>"
    for theirs in filter(lambda name: "deepseek" not in name, distinct()):  # Theirs do not end a turn that has a call.
        read, _ = retold(f"I will lookup.\n{call}", theirs)
        assert "I will lookup." in read and "green valley" in read, theirs
        assert retold("<think>\nriver\n</think>\n\ndog river", theirs)[0].count("river") == 2, theirs


def test_content_that_gets_no_signal_lowers_the_share():
    call = f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>"
    assert retold(f"the red house\n{call}", "gemma4")[1] < 0.9 < retold(f"the red house\n{call}", "qwen2_5")[1]


def test_the_name_of_the_readers_stop_token_stays_text():
    read, share = retold("<think>\nred <end_of_turn> blue\n</think>\n\ndog bird", "gemma3")
    assert "blue" in read and "dog bird" in read and share > 0.8


def test_a_long_loop_is_linked_whole():
    read, share = retold(f"<think>\n{'1, ' * 3000}2\n</think>\n\ndog bird", "gptoss")
    assert read.count("1, ") == 3000 and share == 1
