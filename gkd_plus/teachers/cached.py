"""A teacher that is read from disk."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from ..data.layouts import Batch, CausalLayout, Row
from ..distributed import local_rank, together
from ..generation.sampling import Ids, Sampling
from ..losses.functional import IGNORE
from ..losses.rows import Squash
from ..losses.single_pass import Projection
from ..models.hidden import States
from . import cache_format as disk


def open_manifest(folder: Path, teacher_name: str | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The manifest of a finished cache, checked against the teacher if one is named."""
    manifest = disk.read_manifest(folder)
    if not manifest["finished"]:
        raise ValueError(f"The teacher cache {folder} is unfinished. {disk.REBUILD} again: it resumes.")
    if teacher_name is not None:
        disk.refuse_if_stale(folder, manifest["teacher"], disk.teacher_fingerprint(teacher_name, kwargs))
    return manifest


def sampling_fingerprint(sampling: Sampling) -> dict[str, Any]:
    return {"temperature": sampling.config.temperature, "max_new_tokens": sampling.config.max_new_tokens}


class CachedTeacher:
    """Has `LiveTeacher`'s methods, for the rows that were stored."""

    model = None

    def __init__(self, folder: Path, layout: CausalLayout, device: torch.device) -> None:
        self.folder, self.layout, self.manifest = folder, layout, disk.read_manifest(folder)
        # Each machine may have its own copy, so its ranks check all the files between them.
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        with together():
            for name in [disk.HEAD, *self.manifest["shards"]][local_rank() % neighbours :: neighbours]:
                if not disk.is_whole(folder / name):
                    raise ValueError(f"{folder / name} is missing or damaged. {disk.REBUILD} again: it repairs it.")
        self.head = {name: tensor.to(device) for name, tensor in load_file(folder / disk.HEAD).items()}
        self._open = lru_cache(256)(lambda name: safe_open(folder / name, "pt"))
        self.index: dict[str, dict[bytes, tuple[str, int, int]]] = {"hidden": {}, "completions": {}}
        for name in self.manifest["shards"]:
            for kind, index in self.index.items():
                keys, ends = (self._open(name).get_tensor(f"{kind}_{part}").tolist() for part in ("keys", "ends"))
                index |= {bytes(k): (name, a, b) for k, a, b in zip(keys, [0, *ends], ends, strict=False)}

    def _find(self, kind: str, key: bytes, what: str = "a row of this batch") -> tuple[str, int, int]:
        if key not in self.index[kind]:
            raise ValueError(
                f"The teacher cache {self.folder} is stale: it lacks {what}. The data, chat template, lengths, "
                f"`loss_on` or `seq_kd` have changed. {disk.REBUILD} again: it adds what is missing."
            )
        return self.index[kind][key]

    def _read(self, kind: str, key: bytes) -> Tensor:
        name, start, end = self._find(kind, key)
        return self._open(name).get_slice(kind)[start:end]

    def require(self, rows: Iterable[tuple[int, Row]], split: str, sampling: Sampling | None) -> None:
        """Raise unless the cache has these rows: their answers, or with `sampling` the teacher's own."""
        if sampling is not None:
            disk.refuse_if_stale(self.folder, self.manifest["sampling"], sampling_fingerprint(sampling))
        for number, row in rows:
            if sampling is not None:
                self._find("completions", disk.key(row.prompt or []), f"row {number} of the {split} set")
            elif any(label != IGNORE for label in row.labels):
                self._find("hidden", disk.row_key(row), f"row {number} of the {split} set")

    @contextmanager
    def scores(self, batch: Batch, select_states: None = None) -> Iterator[tuple[Projection, States]]:
        weight = self.head["weight"]
        with together():
            rows = [row for row in self.layout.rows(batch) if any(label != IGNORE for label in row.labels)]
            parts = [self._read("hidden", disk.row_key(row)) for row in rows]
        hidden = torch.cat(parts).to(weight.device) if parts else weight[:0]
        yield Projection(hidden, weight, self.head.get("bias"), Squash(**self.manifest["squash"])), {}

    def completions(self, prompts: Ids, sampling: Sampling, seed: int) -> Ids:
        with together():
            return [self._read("completions", disk.key(prompt)).tolist() for prompt in prompts]
