"""Finds a run's files in a folder that has no list of them, as one of an earlier release has not."""

import re
from pathlib import Path

RESULTS = re.compile(
    r"merged|gkd_plus_(models|split)\.json|trainer_state\.json|(all|train|eval|test)_results\.json|eval\.json"
    r"|report\.html"
)
WEIGHTS = re.compile(
    r"(adapter_model|model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|adapter_config\.json"
)
_BESIDE_WEIGHTS = re.compile(
    r"training_args\.bin|README\.md|((generation|tokenizer|processor|preprocessor|sentence_bert)_)?config\.json"
    r"|tokenizer\.(json|model)|(special_tokens_map|added_tokens|vocab|chat_template|modules)\.json|(merges|vocab)\.txt"
    r"|spiece\.model|chat_template\.jinja|additional_chat_templates|config_sentence_transformers\.json"
    r"|\d_(Pooling|Normalize|Dense)"
)
# A user's own file may have one of these names. One that a run wrote holds one of these marks.
_MARKS = {
    "README.md": (b"generated_from_trainer", b"library_name: peft", b"library_name: sentence-transformers"),
    "config.json": (b'"transformers_version"',),
    "eval.json": (b'"format_version"',),
    "report.html": (b"gkd_plus",),
}


def files_of_unlisted_run(folder: Path) -> list[Path]:
    entries = sorted(folder.glob("*"))
    found = [path for path in entries if RESULTS.fullmatch(path.name) or WEIGHTS.fullmatch(path.name)]
    if any(WEIGHTS.fullmatch(path.name) for path in found):
        found += [path for path in entries if _BESIDE_WEIGHTS.fullmatch(path.name)]
    found = [path for path in found if path.name not in _MARKS or _holds(path, _MARKS[path.name])]
    found += [path for path in folder.glob("samples/*-*.json") if _holds(path, (b'"format_version"',))]
    return [file for path in found for file in (path, *path.rglob("*")) if file.is_file()]


def _holds(path: Path, marks: tuple[bytes, ...]) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        opening = file.read(1 << 20)
    return any(mark in opening for mark in marks)
