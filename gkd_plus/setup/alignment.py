"""Plans a run whose teachers have tokenizers of their own."""

from ..alignment.aligner import Aligner
from ..alignment.translation import Voice
from ..alignment.vocabulary import Vocabulary
from ..teachers.compatibility import ModelInfo


def aligner_of(student: ModelInfo, students_stops: list[int], teacher: ModelInfo, teachers_stops: list[int]) -> Aligner:
    return Aligner(_voice(student, students_stops, "the student"), _voice(teacher, teachers_stops, "the teacher"))


def _voice(model: ModelInfo, stops: list[int], role: str) -> Voice:
    owner = f"{role} {model.name}".strip()
    return Voice.of(Vocabulary(model.tokenizer, model.vocab, stops, owner), model.tokenizer, owner)
