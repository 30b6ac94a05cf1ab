"""Turns the links between a student's and a teacher's tokens into the chunks that the loss compares."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..losses.pooled import Chunk, Path, Split
from .cells import LEFT_OUT, own_cells, shared_cells
from .translation import Link, Translator, Voice
from .vocabulary import prefix_range

_LONGEST_PATH = 32  # Of a longer chunk, only the first position is compared.
_REMEMBERED_PAIRS = 20_000  # Of last tokens.


class Aligner:
    """The second of its `maps`, if there is one, is for the start of a turn, where one model writes a space."""

    splits, rules_out = True, True  # Steps 3 and 4 in docs/background/methods.md. A benchmark turns them off.

    def __init__(self, student: Voice, teacher: Voice) -> None:
        self.to_teacher, self.to_student = Translator(student, teacher), Translator(teacher, student)
        self.sides = student.vocabulary, teacher.vocabulary
        self.maps = [own_cells(*self.sides) if self.to_teacher.same_tokens else shared_cells(self.sides)]
        if any(self.to_teacher.spaces):
            self.maps.append(shared_cells(self.sides, self.to_teacher.spaces))
        self.cells = 1 + max(int(table.max()) for each in self.maps for table in each.of_token)
        self._texts = list(self.maps[0].of_shared_text)
        self._ruled_out = lru_cache(_REMEMBERED_PAIRS)(self._find_ruled_out)

    def tables(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """For a `Pooling`."""
        student, teacher = (torch.from_numpy(np.stack([each.of_token[i] for each in self.maps])) for i in (0, 1))
        return self._numbered(student).to(device), self._numbered(teacher).to(device)

    def _numbered(self, table: Tensor) -> Tensor:
        return table.masked_fill(table == LEFT_OUT, self.cells)

    def chunk(self, link: Link, answers: tuple[list[int], list[int]], first_target: int) -> Chunk:
        """`answers` are the student's and the teacher's, and the student's starts at `first_target`."""
        paths = [ids[places.start : places.stop] for ids, places in zip(answers, link[:2], strict=True)]
        ruled_out = None
        if self.rules_out and link.source.start and link.target.start and not self.to_teacher.same_tokens:
            ruled_out = self._ruled_out(answers[0][link.source.start - 1], answers[1][link.target.start - 1])
        split = self._split(paths, link.opens) if self.splits else None
        if split and ruled_out is not None and split.cell in ruled_out:
            split = None
        return Chunk(first_target + link.source.start, int(link.opens), split, ruled_out)

    def _split(self, paths: Sequence[list[int]], opens: bool) -> Split | None:
        """A chunk whose text is not a shared token would otherwise be taught only as far as its first shared prefix."""
        cells, spaces = self.maps[opens], self.to_teacher.spaces if opens else (b"", b"")
        written = self.sides[0].text(paths[0])
        text = written.removeprefix(spaces[0])
        if not text or text in cells.of_shared_text or not written.startswith(spaces[0]):
            return None
        if self.to_teacher.same_tokens or max(map(len, paths)) > _LONGEST_PATH:
            return None
        cell, found = cells.of_text(text), []
        for side, table, ids in zip(self.sides, cells.of_token, paths, strict=True):
            endings = [side.starting_with(side.text(ids[n:])) for n in range(len(ids))]
            endings[0] = endings[0][table[endings[0]] == cell]  # The others have cells of their own.
            found.append(Path(ids, self._number(table[ids[0]]), endings))
        return Split(self._number(cell), (found[0], found[1]))

    def _number(self, cell: int) -> int:
        return self.cells if cell == LEFT_OUT else int(cell)

    def _find_ruled_out(self, *last: int) -> np.ndarray | None:
        """The cells that would have been part of the last token for one model only."""
        blocked = []
        for side, token in zip(self.sides, last, strict=True):
            piece = side.pieces[token]
            blocked.append(
                {side.pieces[i][len(piece) :] for i in side.starting_with(piece)} - {b""} if piece else set()
            )
        out = np.zeros(len(self._texts), bool)
        for own, other in (blocked, blocked[::-1]):
            for rest in own:
                if not any(rest[:n] in other for n in range(1, len(rest) + 1)):
                    out[prefix_range(self._texts, rest)] = True
                    if 0 <= (cell := self.maps[0].of_text(rest)) < len(out):
                        out[cell] = True
        return out.nonzero()[0] if out.any() else None
