"""The pooled loss against a plain version of it, and at its known zero."""

import itertools
import random
from collections import Counter, defaultdict

import pytest
import torch
from torch.testing import assert_close

from gkd_plus.alignment.aligner import Aligner
from gkd_plus.losses import rows, single_pass
from gkd_plus.losses.divergences import DIVERGENCES, Divergence
from gkd_plus.losses.pooled import Pooled, Pooling
from gkd_plus.losses.single_pass import Projection, single_pass_loss
from tests import reference, tiny
from tests.alignment.test_translation import VOICES, voice


def pooled(aligner, ids, teachers_logits):
    """`teachers_logits` is a function of the teacher's ids, with a row for each."""
    translation = aligner.to_teacher(ids, True)
    chunks = [aligner.chunk(link, (ids, translation.ids), 0) for link in translation.links]
    read = [n for link, chunk in zip(translation.links, chunks, strict=True) for n in link.target[: chunk.size(1)]]
    logits = teachers_logits(translation.ids)
    pooling = Pooling(chunks, len(ids), aligner.tables(torch.device("cpu")), aligner.cells)
    return Pooled(Projection(logits[read]), pooling), translation, logits


def plain_masses(side, space, shared, ids, probs, splits):
    """By the name of each cell, token by token."""

    def cell(i):
        if i in side.stops or side.names[i] in shared:
            return "stop" if i in side.stops else side.names[i]
        text = side.pieces[i][len(space) :] if side.pieces[i].startswith(space) else b""
        return longest(text)

    def longest(text):
        return next((text[:n] for n in range(len(text), 0, -1) if text[:n] in shared), "rest")

    masses = defaultdict(lambda: probs.new_zeros(()))
    for i in range(side.width):
        masses[cell(i)] = masses[cell(i)] + probs[0, i]
    if splits:
        masses, reach = {name: mass * (1 + 1e-5) for name, mass in masses.items()} | {"own": 0}, 1
        for n, token in enumerate(ids):
            ends = [i for i in range(side.width) if side.pieces[i].startswith(side.text(ids[n:]))]
            home = cell(ids[0]) if n else longest(side.text(ids)[len(space) :])
            chance = reach * probs[n, [i for i in ends if n or cell(i) == home]].sum()
            masses["own"], masses[home], reach = masses["own"] + chance, masses[home] - chance, reach * probs[n, token]
    return masses


def plain_loss(aligner, answers, logits, links, chunks, name, heat):
    total, in_order = 0, list(aligner.maps[0].of_shared_text)
    for link, chunk in zip(links, chunks, strict=True):
        spaces = aligner.to_teacher.spaces if link.opens else (b"", b"")
        sides = list(zip(aligner.sides, spaces, strict=True))
        texts = [{p[len(space) :] for p in side.pieces if p.startswith(space)} for side, space in sides]
        shared = (texts[0] & texts[1] - {b""}) | {"<s>"}
        text = aligner.sides[0].text(answers[0][link.source.start : link.source.stop])[len(spaces[0]) :]
        out = set() if chunk.ruled_out is None else {in_order[cell] for cell in chunk.ruled_out}
        home = next((text[:n] for n in range(len(text), 0, -1) if text[:n] in shared), None)
        splits = text and text not in shared and home not in out
        masses = [
            plain_masses(*side, shared, ids[at.start : at.stop], (x[at] / heat).softmax(-1), splits)
            for side, ids, x, at in zip(sides, answers, logits, link, strict=False)
        ]
        names = [each for each in masses[0] if each in masses[1] and each not in out]
        q, p = (torch.stack([each[name] for name in names]).log() for each in masses)
        total = total + reference.divergences(q, p, name) * heat**2
    return total


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.parametrize(("student", "teacher", "heat"), [("bytes", "pieces", 1.0), ("pieces", "bytes", 2.0)])
def test_value_and_gradient_are_the_plain_ones(student, teacher, heat, name, monkeypatch):
    monkeypatch.setattr(rows, "_CPU_ELEMENTS", 3 * tiny.VOCAB)
    monkeypatch.setattr(single_pass, "_CPU_BLOCK_BYTES", 5 * 16 * tiny.VOCAB)
    torch.manual_seed(0)
    aligner, source = Aligner(VOICES[student], VOICES[teacher]), VOICES[student]
    ids = source.vocabulary.cut(source.space + "sleeps 2024 中文 the  river".encode()) + [source.stop]
    targets, translation, theirs = pooled(
        aligner, ids, lambda own: 3 * torch.randn(len(own), aligner.sides[1].width, dtype=torch.float64)
    )
    assert sum(bool(chunk.split) for chunk in targets.pooling.chunks) > 1
    assert any(chunk.ruled_out is not None for chunk in targets.pooling.chunks)
    hidden, head = (torch.randn(n, 8, dtype=torch.float64, requires_grad=True) for n in (len(ids), targets.vocab))
    ce = torch.tensor(ids), torch.full((len(ids),), 0.3, dtype=torch.float64)
    total, _ = single_pass_loss(Projection(hidden, head), targets, Divergence(name, temperature=heat), 0.7, *ce)
    logits = hidden @ head.T
    expected = 0.7 * plain_loss(
        aligner, (ids, translation.ids), (logits, theirs), translation.links, targets.pooling.chunks, name, heat
    )
    expected += 0.3 * torch.nn.functional.cross_entropy(logits, ce[0], reduction="sum")
    assert_close(total, expected)
    assert_close(torch.autograd.grad(total, [hidden, head]), torch.autograd.grad(expected, [hidden, head]))


def model_of(texts, speaker):
    """The model whose samples are exactly these texts, with these probabilities, in the tokenizer's own cut."""
    counts = defaultdict(Counter)
    written = {text: (*speaker.vocabulary.cut(speaker.space + text.encode()), speaker.stop) for text in texts}
    for text, ids in written.items():
        for n, token in enumerate(ids):
            counts[ids[:n]][token] += texts[text]

    def logits(ids):
        table = torch.full((len(ids), speaker.vocabulary.width), 1e-30, dtype=torch.float64)
        for n in range(len(ids)):
            for token, mass in counts[tuple(ids[:n])].items():
                table[n, token] = mass
        return table.log()

    return written, logits


def distribution(seed):
    rng = random.Random(seed)
    texts = {" ".join(words): rng.random() ** 6 for words in itertools.product(WORDS, repeat=2)}
    return {text: mass / sum(texts.values()) for text, mass in texts.items()}


WORDS = "sleeps sings red river runs 2024 2025 中文".split()


@pytest.mark.parametrize(("student", "teacher"), [("bytes", "pieces"), ("pieces", "bytes"), ("bytes", "other bytes")])
def test_two_models_of_one_distribution_over_text_agree(student, teacher):
    aligner, texts = Aligner(VOICES[student], VOICES[teacher]), distribution(0)
    written, ours = model_of(texts, VOICES[student])

    def loss(theirs):
        each = {
            text: single_pass_loss(Projection(ours(ids)), pooled(aligner, list(ids), theirs)[0], Divergence())[0]
            for text, ids in written.items()
        }
        return sum(texts[text] * value.item() for text, value in each.items())

    same, other = (loss(model_of(each, VOICES[teacher])[1]) for each in (texts, distribution(1)))
    assert same < 1e-9 and other > 0.2


def test_the_general_path_is_ordinary_kd_where_the_vocabularies_all_but_agree():
    theirs = tiny.tokenizer()
    theirs.add_tokens(["never written"])
    aligner = Aligner(voice(tiny.tokenizer()), voice(theirs))
    assert not aligner.to_teacher.same_tokens
    ids = aligner.sides[0].cut("the 🙂 river 12".encode()) + [2]
    student, teacher = 3 * torch.randn(2, len(ids), len(theirs), dtype=torch.float64)
    teacher[:, -1] = -torch.inf
    total, _ = single_pass_loss(Projection(student[:, :-1]), pooled(aligner, ids, lambda _: teacher)[0], Divergence())
    assert_close(total, reference.divergences(student[:, :-1], teacher).sum())
