"""A teacher that is read from disk."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from ...config.plan import Plan
from ...config.specs import Loaded
from ...config.teacher_entries import TeacherEntry
from ...core.data_rules import rules_in
from ...core.distributed import local_rank, rank, together, world_size
from ...data.batching.collator import RowReader
from ...data.prepare import Rows, named_splits
from ...generation.picking import filters_of
from ...generation.settings import FILTERS, Ids, Sampling
from ...losses.rows import Squash
from ...losses.targets import Projection
from ...models.loading.compatibility import describe
from ...models.loading.identity import teacher_fingerprint
from ...types import COMPLETIONS, LOGITS, Row, Scores, Teacher, to_device
from ..spec import Source, kwargs_of
from . import format as disk


@dataclass(frozen=True)
class Split:
    """`size` items of a data set, `read` by index. With `sampling`, the teacher's completions replace their answers."""

    name: str
    size: int
    read: Callable[[int], list[Row]]
    sampling: Sampling | None = None

    def keeping(self, keep: Callable[[Row], bool]) -> "Split":
        return replace(self, read=lambda index: list(filter(keep, self.read(index))))


def splits_of(train: Rows, held_out: Rows, reader: RowReader, sampling: Sampling | None) -> list[Split]:
    """`sampling` applies to the training set. A stream cannot be read by index, so it counts as empty."""

    def read(dataset: Rows, index: int) -> list[Row]:
        return reader([dataset[index]])

    return [
        Split(name, len(data) if hasattr(data, "__len__") else 0, partial(read, data), None if index else sampling)
        for index, (name, data) in enumerate(named_splits(train, held_out))
    ]


def sampling_fingerprint(sampling: Sampling) -> dict[str, Any]:
    filters = {name: value for name, value in filters_of(sampling.config).items() if value != FILTERS[name]}
    usual = {"temperature": sampling.config.temperature, "max_new_tokens": sampling.config.max_new_tokens}
    return usual | filters | dict(sampling.own_options)


class CachedTeacher(Teacher):
    """Scores the rows that `gkd-plus cache` stored, and no others."""

    provides = frozenset({LOGITS, COMPLETIONS})

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.manifest = folder, disk.read_manifest(folder)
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
                f"The teacher cache {self.folder} is stale: it lacks {what}. The data, images, template, lengths, "
                f"`loss_on`, `seq_kd` or the teacher's own prompt have changed. {disk.REBUILD} again: it adds what is "
                "missing."
            )
        return self.index[kind][key]

    def _read(self, kind: str, key: bytes) -> Tensor:
        name, start, end = self._find(kind, key)
        return self._open(name).get_slice(kind)[start:end]

    def require(self, splits: list[Split], seen: Callable[[Row], Row]) -> None:
        """Raise on all ranks unless it has each row as it is `seen`: its answer, or the teacher's own completion."""
        with together():
            for split in splits:
                if split.sampling is not None:
                    disk.refuse_if_stale(self.folder, self.manifest["sampling"], sampling_fingerprint(split.sampling))
                for index in range(rank(), split.size, world_size()):
                    for row in map(seen, split.read(index)):
                        if split.sampling is not None:
                            self._find("completions", disk.prompt_key(row), f"row {index} of the {split.name} set")
                        elif row.supervised:
                            self._find("hidden", disk.row_key(row), f"row {index} of the {split.name} set")

    def expect(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if row.supervised:
                self._find("hidden", disk.row_key(row))

    @contextmanager
    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> Iterator[Scores]:
        weight = self.head["weight"]
        parts = [self._read("hidden", disk.row_key(row)) for row in rows if row.supervised]
        hidden = to_device(torch.cat(parts), weight.device) if parts else weight[:0]
        yield Scores(Projection(hidden, weight, self.head.get("bias"), Squash(**self.manifest["squash"])))

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        with together():
            return [self._read("completions", disk.prompt_key(row)).tolist() for row in rows]


@dataclass(frozen=True, eq=False)
class Cached(Source):
    PART = CachedTeacher
    TITLE = "A cache"
    REFUSALS = {
        "The teacher cache holds only final hidden states of fixed completions. Set `lmbda=0` and `hidden_weight=0`, "
        "or drop `teacher_cache_dir`.": lambda spec, plan: plan.options.lmbda > 0 or plan.args.hidden_weight,
        "`align_tokenizers` cannot read a teacher cache. Drop `teacher_cache_dir`.": lambda spec, plan: (
            spec.entry.align_tokenizers
        ),
    }

    @classmethod
    def look_up(cls, entry: TeacherEntry, plan: Plan) -> Self:
        """The cache must be finished, and be of the teacher if one is named."""
        assert entry.cache is not None
        cls(entry).check(plan)  # Before a cache that is missing is complained of.
        folder, kwargs, manifest = entry.cache, kwargs_of(entry, plan), disk.read_manifest(entry.cache)
        if not manifest["finished"]:
            raise ValueError(f"The teacher cache {folder} is unfinished. {disk.REBUILD} again: it resumes.")
        if entry.model is not None:
            disk.refuse_if_stale(folder, manifest["teacher"], teacher_fingerprint(entry.model, kwargs))
        plan.args.follow_data_rules(rules_in(manifest))
        info = describe(str(folder / disk.DESCRIPTION), {"trust_remote_code": plan.args.trust_remote_code})
        return cls(entry, info, kwargs, manifest.get("served_context"))

    def fingerprint(self) -> dict[str, str]:
        return disk.read_manifest(Path(str(self.entry.cache)))["teacher"]

    def build(self, plan: Plan, loaded: Loaded) -> Teacher:
        return CachedTeacher(Path(str(self.entry.cache)), loaded.accelerator.device)


def require_cached_rows(plan: Plan, teacher: Teacher, splits: Callable[[], list[Split]]) -> None:
    """Raises on all ranks unless each cache within the `teacher` has the rows that will reach it."""
    routes = {route.reader.source.entry.cache: route for route in plan.teacher.routes()}
    for each in teacher.walk():
        if isinstance(each, CachedTeacher) and (route := routes.get(each.folder)):
            each.require([split.keeping(route.takes) for split in splits()], route.reader.seen(plan))
