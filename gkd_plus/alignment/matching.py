"""Links the tokens of two spellings of one turn, wherever they hold the same text."""

import re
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


def matched(source: Vocabulary, ours: list[int], target: Vocabulary, theirs: list[int]) -> Translation:
    """`theirs` as a translation of `ours`. If `ours` was cut off before its end, so is the result."""
    pieces = _spelled(source, ours), _spelled(target, theirs)
    our_cuts, their_cuts = ({end: n for n, end in enumerate(accumulate(map(len, each), initial=0))} for each in pieces)
    shared = _shared_bytes(b"".join(pieces[0]), b"".join(pieces[1]))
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
    return Translation(theirs, links, of_template=len(ours) - sum(len(link.source) for link in links))


def _shared_bytes(ours: bytes, theirs: bytes) -> dict[int, int]:
    """For each place in `ours`, the place of the same byte in `theirs`: in a shared phrase, or running on from one."""
    left, right = list(_PHRASE.finditer(ours)), list(_PHRASE.finditer(theirs))
    matcher = SequenceMatcher(None, [each[0] for each in left], [each[0] for each in right], autojunk=False)
    starts = [
        (left[i + n].start(), right[j + n].start()) for i, j, size in matcher.get_matching_blocks() for n in range(size)
    ]
    shared: dict[int, int] = {}
    for (i, j), (next_i, next_j) in pairwise([(0, 0), *starts, (len(ours), len(theirs))]):
        head = len(commonprefix([ours[i:next_i], theirs[j:next_j]]))
        tail = len(commonprefix([ours[i + head : next_i][::-1], theirs[j + head : next_j][::-1]]))
        shared |= {i + n: j + n for n in range(head)} | {next_i - n: next_j - n for n in range(1, tail + 1)}
    return shared


def _spelled(vocabulary: Vocabulary, ids: list[int]) -> list[bytes]:
    return [
        _STOP if i in vocabulary.stops else vocabulary.pieces[i] or _special(vocabulary.names.get(i, "")) for i in ids
    ]


def _special(name: str) -> bytes:
    return _SPECIAL + name.encode() + _SPECIAL
