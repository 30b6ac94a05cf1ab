"""What `gkd-plus inspect` shows of a teacher with another tokenizer."""

from collections.abc import Sequence

from ..alignment.rows import AlignedRow, RowAligner
from ..alignment.vocabulary import Vocabulary
from ..core.terminal import printable
from ..types import Row

MEASURED_ROWS = 500
_SHOWN_CHUNKS = 40


def vocabularies(rows: RowAligner) -> str:
    aligner = rows.aligner
    ours, theirs = (len(side.ids) for side in aligner.sides)
    shared = ours if aligner.to_teacher.same_tokens else len(aligner.maps[0].of_shared_text)
    return f"Aligned, over {shared:,} shared tokens. The student has {ours:,} and the teacher {theirs:,}."


def signal(aligner: RowAligner, rows: Sequence[Row]) -> str:
    aligned = [aligner(row) for row in rows]
    if not (due := sum(each.due for each in aligned)):
        return "The rows have no answers to align. Training logs the share of aligned tokens as `aligned_share`."
    share = sum(each.reached for each in aligned) / due
    return f"{share:.1%} of the student's {due:,} answer tokens in the first {len(rows):,} rows get a signal."


def side_by_side(aligner: RowAligner, row: Row) -> str:
    """The teacher's whole text, and then one line for each chunk, with a bar between tokens."""
    aligned = aligner(row)
    seen = aligned.row if row.supervised else aligner.asked(row)
    text = f"As the teacher sees it:\n{printable(aligner.prompt.encoder.tokenizer.decode(seen.input_ids))}"
    lines = _lines(aligner, row, aligned)
    if not lines:
        return text
    width = max(len(ours) for ours, _ in lines[:_SHOWN_CHUNKS])
    shown = [f"  {ours:{max(width, 7)}}  {theirs}" for ours, theirs in [("student", "teacher"), *lines[:_SHOWN_CHUNKS]]]
    more = [f"  and {len(lines) - _SHOWN_CHUNKS:,} more"] * (len(lines) > _SHOWN_CHUNKS)
    return "\n".join([text, *shown, *more])


def _lines(aligner: RowAligner, row: Row, aligned: AlignedRow) -> list[tuple[str, str]]:
    student, teacher = aligner.aligner.sides
    lines = {place: (_tokens(student, row.input_ids, [place]), "(no signal)") for place in row.supervised}
    for link in aligned.links:
        for place in link.source:
            del lines[place]
        theirs = _tokens(teacher, aligned.row.input_ids, link.target)
        lines[link.source.start] = _tokens(student, row.input_ids, link.source), theirs
    return [lines[place] for place in sorted(lines)]


def _tokens(vocabulary: Vocabulary, ids: list[int], places: Sequence[int]) -> str:
    tokens = [ids[place] for place in places]
    texts = (vocabulary.pieces[i].decode(errors="backslashreplace") or vocabulary.names.get(i, "") for i in tokens)
    return "'" + printable("|".join(texts).replace("\n", "\\n")) + "'"
