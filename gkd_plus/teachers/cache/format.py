"""The teacher cache on disk. `docs/reference/formats.md` describes the format."""

import json
import os
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ...core.distributed import note
from ...models.loading.identity import LATER_KEYS
from ...types import Row

VERSION = 1
MANIFEST, HEAD, DESCRIPTION = "manifest.json", "head.safetensors", "teacher"
REBUILD = "Run `gkd-plus cache` with this recipe"


def key(*parts: list[int], images: bytes = b"") -> bytes:
    return xxhash.xxh3_128_digest(b"".join(array("q", [len(part), *part]).tobytes() for part in parts) + images)


def row_key(row: Row) -> bytes:
    """Rows are found by content, so shuffling, batch size and the number of ranks do not matter."""
    return key(row.input_ids, row.labels, images=row.image_key)


def prompt_key(row: Row) -> bytes:
    return key(row.prompt, images=row.image_key)


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for name in sorted(tensors):
        digest.update(f"{name}{tensors[name].dtype}{list(tensors[name].shape)}".encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy())  # type: ignore[arg-type]
    return digest.hexdigest()


def _write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    partial = path.with_name(f".{path.name}.{os.environ.get('RANK', 0)}.partial")
    write(partial)
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    metadata = {"format_version": str(VERSION), "checksum": _checksum(tensors)}
    _write_atomically(path, lambda partial: save_file(tensors, partial, metadata))


def is_whole(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return (file.metadata() or {}).get("checksum") == _checksum(tensors)
    except (OSError, SafetensorError):
        return False


def stored_tokens(shard: Path) -> int:
    with safe_open(shard, "pt") as file:
        return file.get_slice("hidden").get_shape()[0]


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    text = json.dumps(manifest | {"format_version": VERSION}, indent=1)
    _write_atomically(folder / MANIFEST, lambda partial: partial.write_text(text))


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        version = manifest["format_version"]
    except FileNotFoundError:
        raise ValueError(f"There is no teacher cache in {folder}. {REBUILD} first.") from None
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{folder / MANIFEST} is damaged. {REBUILD} into an empty folder.") from None
    if version != VERSION:
        raise ValueError(
            f"The teacher cache {folder} has format {version}, and this gkd_plus reads {VERSION}. Upgrade."
        )
    return manifest


def refuse_if_stale(folder: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    skipped = {key for key in LATER_KEYS if key not in stored}
    if any(key in wanted and key in stored for key in ("weights", "content")):  # A teacher may be moved.
        skipped.add("name")
    elif "content" in wanted:
        note(f"The teacher cache {folder} knows its adapter only by name. Rebuild it if that adapter has changed.")
    if changes := [
        f"{k}: {stored.get(k)} there, {v} here" for k, v in wanted.items() if k not in skipped and stored.get(k) != v
    ]:
        raise ValueError(f"The teacher cache {folder} is stale ({'; '.join(changes)}). {REBUILD} into an empty folder.")
