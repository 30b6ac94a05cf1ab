"""Plans a run whose teachers have tokenizers of their own."""

from dataclasses import dataclass

from ..alignment.aligner import Aligner
from ..alignment.translation import Voice
from ..alignment.vocabulary import Vocabulary
from ..data.encoding import Encoded
from ..data.formats import Item
from ..data.teacher_prompt import TeacherPrompt
from ..teachers.compatibility import ModelInfo
from ..teachers.routed import teacher_id


def aligner_of(student: ModelInfo, students_stops: list[int], teacher: ModelInfo, teachers_stops: list[int]) -> Aligner:
    return Aligner(_voice(student, students_stops, "the student"), _voice(teacher, teachers_stops, "the teacher"))


def _voice(model: ModelInfo, stops: list[int], role: str) -> Voice:
    owner = f"{role} {model.name}".strip()
    return Voice.of(Vocabulary(model.tokenizer, model.vocab, stops, owner), model.tokenizer, owner)


@dataclass(frozen=True)
class OwnTemplateCheck:
    """Checks before training that a teacher's own template takes each of its rows."""

    prompt: TeacherPrompt
    id: str | None
    ids: tuple[str, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return self.prompt.columns

    def __call__(self, cells: Item, encoded: Encoded) -> set[str]:
        if self.id is not None and teacher_id(cells, self.ids) != self.id:
            return set()
        prompt = self.prompt
        example = prompt.encoder.read(cells)
        is_plain_text = example is not None and example.text is not None and not (prompt.system or prompt.template)
        return set() if is_plain_text else prompt(cells, encoded)
