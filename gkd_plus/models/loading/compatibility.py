"""Checks a student against a teacher from their configs and tokenizers, before any weights load."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import (
    AutoConfig,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from ...vision.image_inputs import ImageInputs
from .adapters import find_adapter
from .hub import find_file, hub_kwargs
from .kinds import refuse_speech

# Options of `from_pretrained` that a config also has, but that say how a model is loaded and not what it is.
_LOADING = ("dtype", "quantization_config", "attn_implementation", "experts_implementation", "device_map", "config")


@dataclass
class ModelInfo:
    name: str
    config: PreTrainedConfig
    generation_config: GenerationConfig
    tokenizer: PreTrainedTokenizerBase  # None if there is none to be found.
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # What its chat template needs in this run.
    homes: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # Where its files are, and how to get them.
    image_inputs: ImageInputs | None = None  # Only in a run that has images.
    source_prefix: str = ""  # What tells a Marian model the language to write in.

    @property
    def takes_images(self) -> bool:
        return getattr(self.config, "vision_config", None) is not None

    @property
    def vocab(self) -> int:
        return self.config.get_text_config(decoder=True).vocab_size

    @property
    def own_stop_ids(self) -> list[int]:
        """Without the tokenizer's EOS, since the tokenizer may be another model's."""
        eos = self.generation_config.eos_token_id
        return [eos] if isinstance(eos, int) else list(eos or ())

    @property
    def stop_ids(self) -> list[int]:
        ids = [*self.own_stop_ids, getattr(self.tokenizer, "eos_token_id", None)]
        return [i for i in ids if i is not None]


def describe(
    model: str | PreTrainedModel, kwargs: dict[str, Any] | None, tokenizer: PreTrainedTokenizerBase = None
) -> ModelInfo:
    """`model` is a name, a path or a loaded model, and `kwargs` are what it is loaded with."""
    kwargs = {"trust_remote_code": False} | (kwargs or {})
    name = model if isinstance(model, str) else model.config.name_or_path
    homes = [(name, kwargs)] if name else []  # Where its files are looked for, in turn.
    if isinstance(model, str):
        adapter = find_adapter(name, kwargs)
        homes += [(adapter.base, adapter.base_kwargs)] if adapter else []
        base, options = homes[-1]
        config = AutoConfig.from_pretrained(base, **{key: x for key, x in options.items() if key not in _LOADING})
        if adapter:
            text = config.get_text_config(decoder=True)
            text.vocab_size = adapter.vocab(text.vocab_size)
        generation = None
        if home := _first_with(homes, "generation_config.json"):
            generation = GenerationConfig.from_pretrained(home[0], **hub_kwargs(home[1]))
    else:
        config, generation = model.config, getattr(model, "generation_config", None)
    refuse_speech(config)
    # Without this look, transformers builds an empty tokenizer for a folder that has none.
    if tokenizer is None and (home := _first_with(homes, "tokenizer_config.json", "tokenizer.json")):
        trust = bool(kwargs["trust_remote_code"])
        tokenizer = AutoTokenizer.from_pretrained(home[0], **hub_kwargs(home[1]), trust_remote_code=trust)
    return ModelInfo(name, config, generation or GenerationConfig.from_model_config(config), tokenizer, homes=homes)


def find_processor(model: ModelInfo, **settings: Any) -> ProcessorMixin | None:
    home = _first_with(model.homes, "processor_config.json", "preprocessor_config.json") if model.takes_images else None
    if home is None:
        return None
    trust = bool(model.homes[0][1]["trust_remote_code"])
    try:
        return AutoProcessor.from_pretrained(home[0], **hub_kwargs(home[1]), trust_remote_code=trust, **settings)
    except ImportError as error:
        raise ValueError(f"The processor of {model.name} needs `pip install 'gkd-plus[vision]'`: {error}") from None


def processor_files(model: ModelInfo) -> dict[str, bytes]:
    """Without them a model that takes images cannot be served, even if it was trained on text alone."""
    names = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
    home = _first_with(model.homes, *names) if model.takes_images else None
    return {name: Path(path).read_bytes() for name in names if home and (path := find_file(home[0], name, home[1]))}


def _first_with(homes: list[tuple[str, dict[str, Any]]], *files: str) -> tuple[str, dict[str, Any]] | None:
    return next((home for home in homes if any(find_file(home[0], file, home[1]) for file in files)), None)


@dataclass
class Compatibility:
    vocab: int  # The leading columns that both heads have.
    stop_ids: list[int]
    student_only: frozenset[int] = frozenset()  # Ids that mean something else, or nothing, to the teacher.
    new_end_of_turn: bool = False
    notes: list[str] = field(default_factory=list)


def check_all(student: ModelInfo, teachers: list[ModelInfo]) -> Compatibility:
    """What the student shares with every one of them."""
    pairs = [check_pair(student, teacher) for teacher in teachers] or [check_pair(student, None)]
    vocab = min(pair.vocab for pair in pairs)
    student_only = frozenset[int]().union(*(pair.student_only for pair in pairs))
    stops = (
        i for pair in pairs for i in pair.stop_ids if i in student.stop_ids or (i < vocab and i not in student_only)
    )
    notes = dict.fromkeys(message for pair in pairs for message in pair.notes)
    return Compatibility(vocab, list(dict.fromkeys(stops)), student_only, notes=list(notes))


def check_pair(student: ModelInfo, teacher: ModelInfo | None) -> Compatibility:
    """Raises for a pair that cannot be distilled. Gives the student the teacher's chat template if it has none."""
    result = Compatibility(student.vocab, list(dict.fromkeys(student.stop_ids)))
    if teacher is None:
        return result
    if student.config.is_encoder_decoder != teacher.config.is_encoder_decoder:
        raise ValueError(
            "One model is an encoder-decoder and the other is not. Choose a teacher of the student's kind."
        )
    result.vocab = min(student.vocab, teacher.vocab)
    if student.vocab != teacher.vocab:
        result.notes.append(
            f"The student's head has {student.vocab:,} columns and the teacher's {teacher.vocab:,}. "
            f"The loss and sampling use the first {result.vocab:,}."
        )
    if teacher.tokenizer is None:
        result.notes.append("The teacher has no tokenizer to compare, so it is assumed to use the student's.")
    else:
        _compare_tokens(student.tokenizer, teacher.tokenizer, result)
        if student.image_inputs is None:  # Otherwise each model has its own.
            _compare_templates(student.tokenizer, teacher.tokenizer, result)
    usable = [i for i in teacher.stop_ids if i < result.vocab and i not in result.student_only]
    if added := [i for i in dict.fromkeys(usable) if i not in result.stop_ids]:
        result.stop_ids += added
        result.notes.append(f"The teacher also stops on the ids {added}. Sampling and the saved student now do too.")
    return result


def _compare_tokens(student: PreTrainedTokenizerBase, teacher: PreTrainedTokenizerBase, result: Compatibility) -> None:
    ours, theirs = ({i: token for token, i in side.get_vocab().items()} for side in (student, teacher))
    added = {*student.added_tokens_decoder, *teacher.added_tokens_decoder}
    differing = sorted(i for i in ours.keys() | theirs.keys() if ours.get(i) != theirs.get(i))
    if clashes := [i for i in differing if i not in added and i in ours and i in theirs]:
        shown = "; ".join(f"id {i} is {ours[i]!r} and {theirs[i]!r}" for i in clashes[:5])
        raise ValueError(
            f"The student and the teacher have different tokenizers: {len(clashes):,} tokens differ ({shown}). "
            "Choose two models of one family, or give GKDTrainer (`gkd-plus gkd`) `align_tokenizers: true`."
        )
    result.student_only = frozenset(i for i in differing if i in ours)
    if differing:
        names = [ours.get(i) or theirs[i] for i in differing[:5]]
        result.notes.append(f"{len(differing):,} added tokens, such as {names}, belong to only one of the models.")


def _compare_templates(
    student: PreTrainedTokenizerBase, teacher: PreTrainedTokenizerBase, result: Compatibility
) -> None:
    if teacher.chat_template and not student.chat_template:
        student.chat_template = teacher.chat_template
        result.notes.append("The student has no chat template, so it takes the teacher's.")
    elif teacher.chat_template and student.chat_template != teacher.chat_template:
        result.notes.append(
            "Warning: the teacher's chat template differs from the student's, and both models see the student's. "
            "To use the teacher's, set `chat_template_path` to the teacher."
        )
