"""Whatever the text and however it was cut, tokens are aligned or masked, and never shifted."""

import random

import pytest
from tokenizers import normalizers

from gkd_plus.alignment.translation import Translator, Voice
from gkd_plus.alignment.vocabulary import Vocabulary
from tests import tiny

WORDS = [*tiny.WORDS, "中文", "2024", "20", "🙂", "é", "   ", "\n\n"]
HARD = [
    "a 🙂 cat🙂🙃",
    "中文 漢字文",
    "12345 2024 7",
    "a   b \t\n\n  c  ",
    " cat",
    "   cat",
    "<s> </s> <|im_end|> <|im_start|>",
    "",
]


def voice(tokenizer):
    vocabulary = Vocabulary(tokenizer, len(tokenizer), [tokenizer.eos_token_id], "it")
    return Voice.of(vocabulary, tokenizer, "it")


VOICES = {
    "bytes": voice(tiny.tokenizer(WORDS[::-1])),
    "other bytes": voice(
        tiny.tokenizer(WORDS[5:12], eos_token="</s>", template=tiny.CHATML.replace("<|im_end|>\n", "</s>"))
    ),
    "pieces": voice(tiny.sentencepiece()),
    "composing pieces": voice(tiny.sentencepiece(WORDS[3:9], tiny.INST.replace("' ' + ", ""), normalizers.NFC())),
}
PAIRS = [(a, b) for a in VOICES for b in VOICES if a != b]


def checked(translator, ids, closing=()):
    """The translation, once each link is known to hold the same bytes at the same place of the text."""
    result = translator(ids, True, closing)
    ours, theirs = translator.source.vocabulary, translator.target.vocabulary
    ends, is_whole = (0, 0), True
    for link in result.links:
        assert link.source.start >= ends[0] and link.target.start >= ends[1] and link.source and link.target
        is_whole &= (link.source.start, link.target.start) == ends
        ends = link.source.stop, link.target.stop
        own, other = ids[link.source.start : ends[0]], result.ids[link.target.start : ends[1]]
        spaces = translator.spaces if link.opens else (b"", b"")
        assert ours.text(own).removeprefix(spaces[0]) == theirs.text(other).removeprefix(spaces[1])
        assert (own[-1] in ours.stops) == (other[-1] in theirs.stops)
        if is_whole:
            assert ours.text(ids[: ends[0]]).lstrip() == theirs.text(result.ids[: ends[1]]).lstrip()
    return result


def masked(ids, result):
    linked = {n for link in result.links for n in link.source}
    return [token for n, token in enumerate(ids) if n not in linked]


@pytest.mark.parametrize(("source", "target"), PAIRS)
@pytest.mark.parametrize("finished", [True, False])
def test_hard_text_is_aligned_whole(source, target, finished):
    source, target = VOICES[source], VOICES[target]
    for text in HARD:
        written = (source.space + text.encode()) * bool(text)
        ids = source.vocabulary.cut(written) + [source.stop] * finished
        result = checked(Translator(source, target), ids)
        assert not masked(ids, result)
        assert target.vocabulary.text(result.ids) == (target.space + text.encode()) * bool(text)
        assert [i for i in result.ids if not target.vocabulary.pieces[i]] == [target.stop] * finished


@pytest.mark.parametrize(
    ("text", "lost"),
    [
        (b"red \xff\xfe cat", b"\xff\xfe"),
        ("中文🙂".encode()[:-1], "🙂".encode()[:-1]),
        ("red cafe\u0301 cat".encode(), " cafe\u0301".encode()),
        ("red a\u2581b cat".encode(), " a\u2581b".encode()),
    ],
)
def test_only_what_the_teacher_cannot_spell_is_masked(text, lost):
    source = VOICES["other bytes"]
    ids = [source.vocabulary.pieces.index(bytes([byte])) for byte in text] + [source.stop]
    result = checked(Translator(source, VOICES["composing pieces"]), ids)
    assert source.vocabulary.text(masked(ids, result)) == lost


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_any_sample_at_all(source, target):
    """Random tokens are cut as no tokenizer would cut them, and hold special tokens and invalid UTF-8."""
    translator, rng = Translator(VOICES[source], VOICES[target]), random.Random(0)
    vocabulary = translator.source.vocabulary
    letters = [i for i, piece in enumerate(vocabulary.pieces) if piece.replace(b" ", b"a").isalnum()]
    for _ in range(150):
        tame = rng.choices(letters, k=rng.randrange(12)) + [translator.source.stop]
        assert vocabulary.text(masked(tame, checked(translator, tame))) in (b"", translator.source.space)
        wild = [rng.choice(rng.choice([letters, letters, range(5), range(vocabulary.width)])) for _ in range(20)]
        checked(translator, wild)


def test_each_template_keeps_its_own_opening_and_closing():
    thinker = voice(
        tiny.tokenizer(
            template=tiny.CHATML.replace("{{ m.content }}", "{{ '<t>\n' * (m.role == 'assistant') + m.content }}")
        )
    )
    plain = VOICES["pieces"]
    there = checked(Translator(plain, thinker), ids := plain.vocabulary.cut(b" cat") + [plain.stop], [thinker.stop, 7])
    assert there.ids == [*thinker.vocabulary.cut(b"<t>\n"), *thinker.vocabulary.cut(b"cat"), thinker.stop, 7]
    back = checked(Translator(thinker, plain), there.ids)
    assert back.ids == ids and back.of_template == len(masked(there.ids, back)) == len(thinker.opening) + 1
