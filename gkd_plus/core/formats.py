"""Every file that a run stores carries a `format_version`, which is 1 for all of them so far."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

KEY, VERSION = "format_version", 1


def versioned(content: Mapping[str, Any], indent: int | None = None) -> str:
    return json.dumps({KEY: VERSION, **content}, indent=indent)


def refuse_if_later(stored: Mapping[str, Any], name: object) -> None:
    if str(stored[KEY]) != str(VERSION):
        raise ValueError(f"{name} was written by a later gkd_plus. Upgrade the package.")


def read_versioned(path: Path) -> dict[str, Any] | None:
    """None if there is no such file."""
    if not path.is_file():
        return None
    stored = json.loads(path.read_bytes())
    refuse_if_later(stored, path)
    return stored
