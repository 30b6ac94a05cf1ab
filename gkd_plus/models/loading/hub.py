"""Finds a model's files, in a folder or on the hub."""

from typing import Any

from transformers.utils import cached_file

from ...core._compat import HUB_KEYS


def hub_kwargs(kwargs: dict[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (kwargs or {}).items() if key in HUB_KEYS and value is not None}


def find_file(name: str, filename: str, kwargs: dict[str, Any] | None) -> str | None:
    try:
        return cached_file(name, filename, **hub_kwargs(kwargs))
    except (OSError, ValueError):
        return None
