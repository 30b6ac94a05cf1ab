"""What kind of model a folder holds, by its own files."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

from .hub import find_file

HEADS = ("SequenceClassification", "TokenClassification", "QuestionAnswering")
MODULES, LIBRARY_CONFIG = "modules.json", "config_sentence_transformers.json"
_NEVER_CAUSAL = ("cpmant", "prophetnet", "xlm", "xlnet")
_SPEECH = {*modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES, *modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES}
_SPEECH -= {*modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES}  # Those also take text alone.


def refuse_speech(config: PreTrainedConfig) -> None:
    is_text_decoder = not config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.model_type in _SPEECH and not is_text_decoder:
        raise ValueError(f"{config.model_type} is a speech model, and gkd_plus takes none. Choose a model of text.")


def refuse_unless_causal(config: PreTrainedConfig, role: str) -> None:
    """A token's logits must not depend on what follows it, which is the answer or padding."""
    is_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    if config.model_type in _NEVER_CAUSAL and not config.is_encoder_decoder:
        raise ValueError(f"The {role} is of the type {config.model_type}, which reads later tokens. Choose another.")
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder:
        raise ValueError(
            f"The {role} is a {config.model_type} encoder, which would read the answer. Choose a causal model, or "
            "use `gkd-plus classifier` or `gkd-plus embedding`."
        )


def saved_class(config: PreTrainedConfig) -> Any:
    """The one that has all of the folder's weights, its head among them."""
    name, own_code = (config.architectures or [""])[0], getattr(config, "auto_map", {})
    name = next((auto for auto, target in own_code.items() if target.endswith(f".{name}")), name)
    return getattr(transformers, name, transformers.AutoModel)


def head_of(config: PreTrainedConfig) -> str | None:
    return next((head for head in HEADS if f"For{head}" in (config.architectures or [""])[0]), None)


def embedder_type(name: str, kwargs: dict[str, Any] | None) -> str | None:
    """The class of sentence-transformers that saved it, if any did."""
    if file := find_file(name, LIBRARY_CONFIG, kwargs):
        return str(json.loads(Path(file).read_bytes()).get("model_type", "SentenceTransformer"))
    return "SentenceTransformer" if find_file(name, MODULES, kwargs) else None


def job_for(student: PreTrainedConfig, is_embedder: bool, teacher: PreTrainedConfig | None) -> str:
    """The command that trains it."""
    if is_embedder:
        return "embedding"
    if head_of(student) or (teacher is not None and head_of(teacher)):
        return "classifier"
    if student.is_encoder_decoder:
        return "seq2seq"
    is_encoder = type(student) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(student, "is_decoder", False)
    return "embedding" if is_encoder else "gkd"


def label_names(config: PreTrainedConfig | None) -> list[str]:
    """Empty if they are only transformers' stand-ins."""
    names = [str(name) for _, name in sorted((getattr(config, "id2label", None) or {}).items())]
    return [] if all(name.startswith("LABEL_") for name in names) else names


def label_order(student: PreTrainedConfig | None, teacher: PreTrainedConfig | None) -> list[int] | None:
    """The teacher's column for each of the student's labels. None if they can only be matched by place."""
    ours, theirs = ([name.casefold() for name in label_names(config)] for config in (student, teacher))
    if len(ours) < 2 or not theirs or ours == theirs:
        return None
    if sorted(ours) != sorted(theirs) or len(set(ours)) < len(ours):
        raise ValueError(
            f"The student's labels are {label_names(student)} and the teacher's {label_names(teacher)}. They are "
            "matched by name, so give both models the same names in `id2label`."
        )
    return [theirs.index(name) for name in ours]
