"""`gkd-plus shrink`."""

import json
import random
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import PreTrainedModel

from ..config.options import checked_columns, listed
from ..data.batching.collator import AlignmentCollator
from ..data.prepare import Rows, tokenized
from ..data.sources import load_source
from ..data.summary import summarized
from ..data.texts import head
from ..models.fast.onednn import use_onednn
from ..models.loading.adapters import find_adapter
from ..models.loading.compatibility import ModelInfo, describe, find_processor
from ..models.loading.hub import find_file, hub_kwargs
from ..models.loading.kinds import LIBRARY_CONFIG, MODULES, saved_class
from ..models.shrink import LAYER_MAP, shrink_model
from ..pruning.search import prune
from ..pruning.shapes import shape_of, shapes_near
from ..types import Row

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}
_LONGEST_ROW, _USUAL_ROWS = 1024, 128


@dataclass(frozen=True)
class Size:
    """The command's flags."""

    layers: str | None = None
    encoder_layers: str | None = None
    parameters: str | None = None
    rows: int | None = None

    def __post_init__(self) -> None:
        if (self.layers is None) == (self.parameters is None) or (self.encoder_layers and not self.layers):
            raise ValueError("Give either `--layers`, with any `--encoder_layers`, or `--parameters`.")
        if self.rows is not None and (not isinstance(self.rows, int) or self.rows < 1 or self.parameters is None):
            raise ValueError("`--rows` goes with `--parameters`, and must be at least 1.")

    @property
    def count(self) -> int:
        match = re.fullmatch(r"(\d+(?:_\d+)*\.?\d*(?:e\+?\d\d?)?) ?([kmb]?)", str(self.parameters).lower())
        if not match or not (count := round(float(match[1]) * _UNITS[match[2]])):
            raise ValueError(f"`--parameters` is {self.parameters!r}. Give a number such as 90M or 1.5B.")
        return count


def _layers(text: object) -> int | list[int] | None:
    text = ",".join(map(str, text)) + "," if isinstance(text, list) else text
    try:
        numbers = [int(part) for part in str(text).split(",") if part.strip()] if text is not None else []
        return None if text is None else numbers if "," in str(text) else numbers[0]
    except (ValueError, IndexError):
        raise ValueError(f"Layers must be a count such as 2, or a list such as 0,3,5. Got {text!r}.") from None


def shrinker(teacher: ModelInfo, size: Size) -> Callable[[PreTrainedModel, list[Row]], PreTrainedModel]:
    """It refuses what can be seen without weights."""
    if size.parameters is None:
        layers, encoder_layers = _layers(size.layers) or 0, _layers(size.encoder_layers)
        return lambda model, rows: shrink_model(model, layers, encoder_layers)
    shapes = shapes_near(teacher.config, size.count)
    return lambda model, rows: prune(model, shapes, rows)


def shrink_on_file(teacher: str, output_dir: str, size: Size, data: str | None, columns: str | None) -> None:
    if (size.parameters is None) != (data is None) or (columns and not data):
        raise ValueError("`--parameters` needs `--data`, on which it measures what matters. `--layers` takes none.")
    if data is not None and (rows := load_source(data, "train")) is None:
        raise ValueError(f"{data} has no split `train`. Give one of its files instead.")
    shrink(teacher, output_dir, size, rows if data else None, checked_columns(listed(columns, "dataset_columns")))


def shrink(
    teacher: str, output_dir: str, size: Size, data: Rows = None, columns: dict[str, str] | None = None, **hub: Any
) -> None:
    """`hub` says how the teacher's files are found, as its `revision` does."""
    output = Path(output_dir)
    if output.is_file() or any(output.glob("*")):
        raise ValueError(f"{output_dir} is not empty. Choose a new folder.")
    if find_adapter(teacher, hub):
        raise ValueError(f"{teacher} is an adapter. Shrink the merged model, which `save_merged_model` writes.")
    info = describe(teacher, hub)
    make, rows = (
        shrinker(info, size),
        _some_rows(info, data, columns, size.rows or _USUAL_ROWS) if size.parameters else [],
    )
    model = saved_class(info.config).from_pretrained(teacher, **hub, **_placing() if rows else {})
    use_onednn(model)
    with torch.no_grad():
        student = make(model, rows).to(info.config.dtype or model.dtype)
    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".writing-", dir=output.parent) as folder:
        for part in filter(None, (student, info.tokenizer, find_processor(info))):
            part.save_pretrained(Path(folder, "student"))
        _copy_modules(teacher, Path(folder, "student"), hub_kwargs(hub))
        Path(folder, "student").rename(output.resolve())
    kept = {key: value for key, value in getattr(student.config, LAYER_MAP).items() if key != "format_version"}
    print(f"Saved {student.num_parameters():,} parameters to {output_dir}, keeping {kept}.")
    if size.parameters:
        print(f"It has {shape_of(student.config)}. Distil it before you use it.")


def _placing() -> dict[str, object]:
    """A CPU may be slow in 16 bits."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return {"device_map": {"": device}} if device else {"dtype": torch.float32}


def _some_rows(teacher: ModelInfo, data: Rows, columns: dict[str, str] | None, count: int) -> list[Row]:
    if teacher.tokenizer is None:
        raise ValueError(f"{teacher.name} has no tokenizer to read the data with. Save one into its folder.")
    table = head(data)
    some = table.select(sorted(random.Random(0).sample(range(len(table)), min(count, len(table)))))
    collator = AlignmentCollator(teacher.tokenizer, _LONGEST_ROW, dataset_columns=checked_columns(columns))
    encoded = tokenized(some, collator.encoder, "measuring")  # A stage does this on one rank, so with no collective.
    summarized(encoded, "measuring").refuse_if_empty(collator.encoder.budget.prompt_room())
    return collator.rows([row for row in encoded if row["input_ids"]])


def _copy_modules(teacher: str, folder: Path, hub: dict[str, Any]) -> None:
    """What sentence-transformers keeps beside the encoder: its pooling, dense layers, prompts and length."""
    if (path := find_file(teacher, MODULES, hub)) is None:
        return
    inner = [f"{Path(each['path']).name}/*" for each in json.loads(Path(path).read_bytes()) if each["path"]]
    patterns = [MODULES, LIBRARY_CONFIG, "sentence_*_config.json", *inner]
    home = Path(teacher if Path(teacher).is_dir() else snapshot_download(teacher, allow_patterns=patterns, **hub))
    for file in (file for pattern in patterns for file in home.glob(pattern) if file.is_file()):
        (folder / file.relative_to(home)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / file.relative_to(home))
