"""Keeps tokens, keys and a teacher's prompts out of whatever is stored, printed or tracked."""

import re
from collections.abc import Mapping
from os import PathLike
from typing import Any

HIDDEN = "<hidden>"
PROMPTS = ("teacher_system_prompt", "teacher_prompt_template")
_SECRET_NAME = re.compile(
    r"token|proxies|(extra_)?headers|(.*[_-])?((auth|access|api|hf|hub)[_-]?(token|key)|secret|password|authorization)",
    re.I,
)
_LOGIN = re.compile(r"\w+://[^/@\s]+@")


def without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, with `HIDDEN` in the place of each secret at any depth."""
    return {name: _shown(str(name), value) for name, value in options.items()}


def _shown(name: str, value: Any) -> Any:
    is_secret = (
        name in PROMPTS
        or f"teacher_{name}" in PROMPTS
        or name == "teachers"  # As JSON, which may hold a prompt.
        or _is_credential(name, value)
    )
    is_loaded = name == "model" and not isinstance(value, str | PathLike | None)  # A teacher, with all its weights.
    if is_loaded or (is_secret and value and isinstance(value, str | Mapping)):
        return HIDDEN
    if type(value) in (list, tuple):
        return type(value)(_shown(name, each) for each in value)
    return without_secrets(value) if type(value) is dict else value


def without_credentials(value: Any) -> Any:
    """A recipe that still runs: its tokens and keys are left out at any depth, and its prompts stay."""
    if isinstance(value, list):
        return [without_credentials(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {key: without_credentials(each) for key, each in value.items() if not _is_credential(str(key), each)}


def _is_credential(name: str, value: object) -> bool:
    return bool(_SECRET_NAME.fullmatch(name) or (isinstance(value, str) and _LOGIN.match(value)))


def is_hidden(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(is_hidden, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value == HIDDEN
