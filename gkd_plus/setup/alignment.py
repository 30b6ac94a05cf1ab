"""Plans a run whose teachers have tokenizers of their own."""

from ..alignment.aligner import Aligner
from ..alignment.translation import Voice
from ..alignment.vocabulary import Vocabulary
from ..teachers.compatibility import Compatibility, ModelInfo, check_all
from .teacher_plan import TeacherPlan
from .templates import settle_chat_template


def align(teacher: TeacherPlan, student: ModelInfo, compatibility: Compatibility) -> None:
    assert teacher.info is not None
    if teacher.info.config.is_encoder_decoder or teacher.info.tokenizer is None:
        raise ValueError(f"`align_tokenizers` needs a causal teacher with a tokenizer, which {teacher.name} is not.")
    own = check_all(teacher.info, [])
    if not teacher.info.tokenizer.chat_template:
        compatibility.notes.append(f"The teacher {teacher.name} has no chat template, so it gets a plain one.")
    settle_chat_template(teacher.info, own)
    teacher.aligner = Aligner(
        _voice(student, compatibility.stop_ids, "the student"), _voice(teacher.info, own.stop_ids, "the teacher")
    )
    compatibility.vocab = min(compatibility.vocab, len(teacher.aligner.maps[0].of_token[0]))


def _voice(model: ModelInfo, stops: list[int], role: str) -> Voice:
    owner = f"{role} {model.name}".strip()
    return Voice.of(Vocabulary(model.tokenizer, model.vocab, stops, owner), model.tokenizer, owner)
