"""`gkd-plus shrink`."""

import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from ..models.loading.compatibility import describe, find_processor
from ..models.loading.hub import find_file
from ..models.loading.kinds import LIBRARY_CONFIG, MODULES, saved_class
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
    with torch.no_grad():
        student = shrink_model(saved_class(info.config).from_pretrained(teacher), *wanted)
    for part in filter(None, (student, info.tokenizer, find_processor(info))):
        part.save_pretrained(output_dir)
    _copy_modules(teacher, Path(output_dir))
    kept = {key: value for key, value in getattr(student.config, LAYER_MAP).items() if key != "format_version"}
    print(f"Saved {student.num_parameters():,} parameters to {output_dir}, keeping {kept}.")


def _copy_modules(teacher: str, folder: Path) -> None:
    """What sentence-transformers keeps beside the encoder: its pooling, dense layers, prompts and length."""
    if (listed := find_file(teacher, MODULES, None)) is None:
        return
    inner = [f"{Path(each['path']).name}/*" for each in json.loads(Path(listed).read_bytes()) if each["path"]]
    patterns = [MODULES, LIBRARY_CONFIG, "sentence_*_config.json", *inner]
    home = Path(teacher if Path(teacher).is_dir() else snapshot_download(teacher, allow_patterns=patterns))
    for file in (file for pattern in patterns for file in home.glob(pattern) if file.is_file()):
        (folder / file.relative_to(home)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / file.relative_to(home))
