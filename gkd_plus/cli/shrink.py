"""`gkd-plus shrink`."""

from pathlib import Path

import torch
import transformers

from ..models.loading.compatibility import describe, find_processor
from ..models.shrink import LAYER_MAP, shrink_model


def shrink(teacher: str, output_dir: str, layers: str, encoder_layers: str | None) -> None:
    def choice(text: str) -> int | list[int]:
        try:
            return [int(part) for part in text.split(",") if part.strip()] if "," in text else int(text)
        except ValueError:
            raise ValueError(f"Layers must be a count such as 2, or a list such as 0,3,5. Got {text!r}.") from None

    if any(Path(output_dir).glob("*")):
        raise ValueError(f"{output_dir} is not empty. Choose a new folder.")
    wanted = choice(layers), None if encoder_layers is None else choice(encoder_layers)
    info = describe(teacher, None)
    kind = getattr(transformers, (info.config.architectures or [""])[0], transformers.AutoModel)
    with torch.no_grad():
        student = shrink_model(kind.from_pretrained(teacher), *wanted)
    for part in filter(None, (student, info.tokenizer, find_processor(info))):
        part.save_pretrained(output_dir)
    kept = {key: value for key, value in getattr(student.config, LAYER_MAP).items() if key != "format_version"}
    print(f"Saved {student.num_parameters():,} parameters to {output_dir}, keeping {kept}.")
