"""Plans a run whose rows have images."""

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from peft import PeftConfig
from transformers import PreTrainedModel, ProcessorMixin

from ..config.declaring import refuse_first
from ..config.options import TokenArguments
from ..config.teacher_entries import TeacherEntry
from ..core._compat import attention_name
from ..core.distributed import note
from ..data.prepare import Rows, named_splits, undecoded
from ..data.summary import STREAM_ROWS
from ..models.loading.compatibility import ModelInfo, find_processor
from .image_inputs import ImageInputs
from .reading import has_image_column, has_images
from .tower import tower_names


def any_images(data: Sequence[Rows], columns: Any) -> bool:
    """`data` are the training and evaluation sets. Of a stream, only the opening is looked at."""
    for _, dataset in named_splits(*data) if data else ():
        for row in islice(undecoded(dataset), None if hasattr(dataset, "__len__") else STREAM_ROWS):
            with suppress(ValueError):  # The encoder names a bad row.
                if has_image_column(row) or has_images(row, columns):
                    return True
    return False


def ready_student_for_images(
    args: TokenArguments, student: ModelInfo, given: ProcessorMixin | None, loading: dict[str, Any]
) -> None:
    """`given` is the trainer's `processing_class`."""
    refusals = {
        "The rows have images, so `processing_class` must be the student's processor. Pass that, or leave it "
        "out.": not isinstance(given, ProcessorMixin | None),
        "`processor_kwargs` cannot apply to a processor that is already loaded. Leave one of them out.": given
        and args.processor_kwargs,
    }
    refuse_first(refusals)
    _give_processor(student, given, args.processor_kwargs, loading)


def _give_processor(model: ModelInfo, given: ProcessorMixin | None, settings: Any, loading: dict[str, Any]) -> None:
    """The model then uses its processor's tokenizer and chat template. `given` may be that processor."""
    processor = given or find_processor(model, **settings or {})
    if processor is None:
        raise ValueError(
            f"The rows have images, but there is no processor with {model.name or 'a loaded model'}. Save one in its "
            "folder, or pass the student's as `processing_class`."
        )
    known = {*dir(processor), *dir(processor.image_processor), *processor.image_processor.valid_kwargs.__annotations__}
    if unknown := [name for name in settings or () if name not in known]:
        raise ValueError(
            f"The processor of {model.name} has no settings {unknown}. See its `preprocessor_config.json`."
        )
    if not hasattr(processor, "image_token") or not hasattr(model.config, "image_token_id"):
        raise ValueError(f"{model.name} does not take an image as tokens in its text, so it is not supported.")
    attention = loading.get("attn_implementation") or attention_name(model.config)
    if "flash" in str(attention) and "token_type_ids" in processor.model_input_names:
        raise ValueError(f"In {model.name} an image's tokens see each other, which flash attention misses. Use `sdpa`.")
    processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
    model.tokenizer, model.image_inputs = processor.tokenizer, ImageInputs(processor, model.config)


def ready_teacher_for_images(
    teacher: ModelInfo, entry: TeacherEntry, loading: dict[str, Any], student: ModelInfo
) -> None:
    """One that cannot be given images still reads the rows' text in its own template."""
    if teacher.takes_images and (entry.cache or not entry.server_url):
        _give_processor(teacher, None, entry.processor_kwargs, loading)
    elif teacher.tokenizer is None or not teacher.tokenizer.chat_template:
        teacher.tokenizer = student.tokenizer


def sparing_the_tower(config: PeftConfig | None, student: PreTrainedModel) -> PeftConfig | None:
    """Unless the config names a part of the tower, or says itself what to leave out."""
    if config is None or getattr(config, "exclude_modules", True) is not None:
        return config
    tower = tower_names(student)
    if any(name.rpartition(".")[2] in str(config.target_modules) for name in tower):
        return config
    config = copy.deepcopy(config)
    config.exclude_modules = rf"({'|'.join(map(re.escape, tower))})(\..*)?"
    note("The adapter leaves the vision tower alone. To adapt that too, set `lora_vision_tower: true`.")
    return config
