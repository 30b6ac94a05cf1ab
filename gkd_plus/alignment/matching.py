"""Links the tokens of two spellings of one turn, wherever they hold the same text."""

import re
from bisect import bisect_left, bisect_right
from difflib import SequenceMatcher
from itertools import accumulate, pairwise
from os.path import commonprefix

from .translation import Link, Translation
from .vocabulary import Vocabulary

# No text holds these bytes, so a special token matches only its like, and a stop token any other.
_SPECIAL, _STOP = b"\xfe", b"\xff"
_SYNTAX = rb"""\n<>{}\[\]()"':=,|\xfe\xff"""
# Text is compared in tags and phrases, which end where a template's syntax may begin. Single bytes would take too long.
_PHRASE = re.compile(rb"<[^<>\s=]{1,40}>|[^\s%b](?:[^%b]*[^\s%b])?|\xff" % (_SYNTAX, _SYNTAX, _SYNTAX))
_LONG = 200  # Bytes.


def matched(source: Vocabulary, ours: list[int], target: Vocabulary, theirs: list[int], said: list[str]) -> Translation:
    """`theirs` as a translation of `ours`. If `ours` was cut off before its end, so is the result.

    `said` are the texts in `ours` that are not its template's.
    """
    pieces, texts = (_spelled(source, ours), _spelled(target, theirs)), [text.encode() for text in said]
    our_cuts, their_cuts = ({end: n for n, end in enumerate(accumulate(map(len, each), initial=0))} for each in pieces)
    shared = _shared_bytes(b"".join(pieces[0]), b"".join(pieces[1]), texts)
    links, since = [], None
    for place in sorted(shared):
        if shared.get(place - 1) != shared[place] - 1:
            since = None
        if since is None and place in our_cuts and shared[place] in their_cuts:
            since = our_cuts[place], their_cuts[shared[place]]
        if since is not None and place + 1 in our_cuts and shared[place] + 1 in their_cuts:
            links.append(Link(range(since[0], our_cuts[place + 1]), range(since[1], their_cuts[shared[place] + 1])))
            since = None
    if not set(ours) & set(source.stops):
        theirs = theirs[: links[-1].target.stop] if links else []
    due = _tokens_within(pieces[0], texts).union(*(link.source for link in links))
    return Translation(theirs, links, of_template=len(ours) - len(due))


def _tokens_within(pieces: list[bytes], texts: list[bytes]) -> set[int]:
    """The indices of those that spell the texts, each of which is looked for after the one before it."""
    whole, cuts, found, end = b"".join(pieces), list(accumulate(map(len, pieces), initial=0)), set[int](), 0
    for text in texts:
        if (start := whole.find(text, end)) >= 0 or (start := whole.find(text)) >= 0:
            end = start + len(text)
            found.update(range(bisect_left(cuts, start), bisect_right(cuts, end) - 1))
    return found


def _shared_bytes(ours: bytes, theirs: bytes, texts: list[bytes]) -> dict[int, int]:
    """For each place in `ours`, the place of the same byte in `theirs`: in a shared phrase, or running on from one."""
    left, right = _phrases(ours, texts, theirs), _phrases(theirs, texts, ours)
    matcher = SequenceMatcher(None, list(left.values()), list(right.values()), autojunk=False)
    our_starts, their_starts, blocks = list(left), list(right), matcher.get_matching_blocks()
    starts = [(our_starts[i + n], their_starts[j + n]) for i, j, size in blocks for n in range(size)]
    shared: dict[int, int] = {}
    for (i, j), (next_i, next_j) in pairwise([(0, 0), *starts, (len(ours), len(theirs))]):
        head = len(commonprefix([ours[i:next_i], theirs[j:next_j]]))
        tail = len(commonprefix([ours[i + head : next_i][::-1], theirs[j + head : next_j][::-1]]))
        shared |= {i + n: j + n for n in range(head)} | {next_i - n: next_j - n for n in range(1, tail + 1)}
    return shared


def _phrases(whole: bytes, texts: list[bytes], other: bytes) -> dict[int, bytes]:
    """By their starts. A long text that both have counts as one, since matching takes quadratic time if it loops."""
    long = {}
    for text in texts:
        if len(text) > _LONG and text in other and (start := whole.find(text)) >= 0:
            long[start], whole = text, whole.replace(text, b" " * len(text), 1)
    return dict(sorted((long | {each.start(): each[0] for each in _PHRASE.finditer(whole)}).items()))


def _spelled(vocabulary: Vocabulary, ids: list[int]) -> list[bytes]:
    return [
        _STOP if i in vocabulary.stops else vocabulary.pieces[i] or _special(vocabulary.names.get(i, "")) for i in ids
    ]


def _special(name: str) -> bytes:
    return _SPECIAL + name.encode() + _SPECIAL
