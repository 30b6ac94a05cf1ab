"""The cells that two vocabularies are pooled into: the tokens that both have, the end of a turn, and the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .vocabulary import Vocabulary

LEFT_OUT = -1


@dataclass(frozen=True)
class Cells:
    """`of_token` has the student's and the teacher's cell for each id."""

    of_token: tuple[np.ndarray, np.ndarray]
    of_shared_text: dict[bytes, int]  # In the order of the texts, which is also that of their cells.
    rest: int = LEFT_OUT

    def of_text(self, text: bytes) -> int:
        """The cell of its longest shared prefix."""
        prefixes = (text[:length] for length in range(len(text), 0, -1))
        return next((self.of_shared_text[each] for each in prefixes if each in self.of_shared_text), self.rest)


def shared_cells(sides: tuple[Vocabulary, Vocabulary], spaces: Sequence[bytes] = (b"", b"")) -> Cells:
    """`spaces` are what each side's tokens start with that is not part of the text."""
    texts = [
        [piece.removeprefix(space) if piece.startswith(space) else b"" for piece in side.pieces[: side.width]]
        for side, space in zip(sides, spaces, strict=True)
    ]
    shared = {text: cell for cell, text in enumerate(sorted(set(texts[0]) & set(texts[1]) - {b""}))}
    stop, rest = len(shared), len(shared) + 1
    named = [name for _, name in sorted(sides[0].names.items()) if all(s.special(name) is not None for s in sides)]
    lookup = Cells((np.empty(0), np.empty(0)), shared, rest)
    tables = np.array([lookup.of_text(text) for text in texts[0]]), np.array([lookup.of_text(t) for t in texts[1]])
    for side, table in zip(sides, tables, strict=True):
        table[[i for i in side.stops if i < len(table)]] = stop
        table[[side.ids[name] for name in named]] = rest + 1 + np.arange(len(named))
    if all(rest in table for table in tables):
        return Cells(tables, shared, rest)
    for table in tables:  # One side could never match what the other has there.
        table[table == rest] = LEFT_OUT
    return Cells(tables, shared)


def own_cells(student: Vocabulary, teacher: Vocabulary) -> Cells:
    """For one set of tokens under two numberings. Each column that both heads have is a cell, as in ordinary KD."""
    width = min(student.head, teacher.head)
    teachers = [student.ids[teacher.names[i]] if i in teacher.names else i for i in range(width)]
    return Cells((np.arange(width), np.array(teachers)), {})
