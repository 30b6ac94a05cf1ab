"""Writes the teacher cache, from any number of ranks, and resumes after a kill."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from tqdm.auto import tqdm

from ...core import data_rules
from ...core.distributed import any_rank, gathered, machines_share, rank, together, world_size
from ...core.tally import broken_teacher_error
from ...generation.settings import Sampling, derived_seed
from ...losses.targets import Projection
from ...models.loading.compatibility import ModelInfo
from ...types import FILLER, LOGITS, Row, Teacher
from . import format as disk
from .reader import Split, sampling_fingerprint

SHARD_ROWS = 256


@dataclass
class CacheWriter:
    folder: Path
    teacher: Teacher
    seen: Callable[[Row], Row]  # A row with the teacher's own prompt, by which it is found.
    batch_size: int
    seed: int
    served_context: int | None = None  # It bounds a row with the teacher's own prompt, so training must know it.
    rules: int = data_rules.CURRENT

    def write(self, splits: list[Split], info: ModelInfo, fingerprint: dict[str, str]) -> dict[str, Any]:
        """All ranks must call this. Returns the manifest."""
        if not machines_share(self.folder):
            raise ValueError(
                f"The machines do not share {self.folder}. Write the cache to a folder that they share, or write it "
                "on one machine and copy it to the others."
            )
        manifest = self._begin(splits, info, fingerprint)
        chunks = [(split, start) for split in splits for start in range(0, split.size, SHARD_ROWS)]
        names = []
        for first in tqdm(range(0, len(chunks), world_size()), "Caching the teacher", disable=rank() > 0):
            # A rank with nothing to do still takes part, because a sharded teacher needs it.
            split, start = chunks[first + rank()] if first + rank() < len(chunks) else (splits[0], splits[0].size)
            with together():
                rows = [row for i in range(start, min(start + SHARD_ROWS, split.size)) for row in split.read(i)]
                keys = [disk.prompt_key(row) if split.sampling else disk.row_key(row) for row in map(self.seen, rows)]
                name = f"rows-{xxhash.xxh3_128_hexdigest(b''.join(keys))}.safetensors"
                names += [name] if rows else []
                pending = [] if disk.is_whole(self.folder / name) else rows
            if any_rank(bool(pending)):
                tensors = self._shard(pending, split.sampling is not None, splits[0].sampling)
                with together():
                    if not tensors["hidden"].isfinite().all():
                        raise broken_teacher_error("for a row that was to be cached")
                    if pending:
                        disk.write_tensors(self.folder / name, tensors)
        names = gathered(names)
        with together():
            if rank() == 0:
                earlier = [
                    name for name in manifest["shards"] if name not in names and disk.is_whole(self.folder / name)
                ]
                disk.write_manifest(self.folder, manifest | {"shards": sorted({*names, *earlier}), "finished": True})
        return disk.read_manifest(self.folder)

    def _begin(self, splits: list[Split], info: ModelInfo, fingerprint: dict[str, str]) -> dict[str, Any]:
        manifest: dict[str, Any] = {"teacher": fingerprint, "sampling": {}, "shards": [], "finished": False}
        manifest[data_rules.KEY] = self.rules
        with together():
            if (self.folder / disk.MANIFEST).exists():
                manifest = disk.read_manifest(self.folder)
                disk.refuse_if_stale(self.folder, manifest["teacher"], fingerprint)
            elif any(self.folder.glob("rows-*.safetensors")):
                raise ValueError(f"{self.folder} has rows of an unknown teacher. {disk.REBUILD} into an empty folder.")
            if splits[0].sampling is not None:
                wanted = sampling_fingerprint(splits[0].sampling)
                disk.refuse_if_stale(self.folder, manifest["sampling"] or wanted, wanted)
                manifest["sampling"] = wanted
        with self._scores([]) as projection, together():
            if projection.weight is None:
                raise ValueError(
                    "This teacher's head is not a plain linear layer, so it cannot be cached. Run it live."
                )
            manifest["served_context"] = self.served_context
            manifest["squash"] = asdict(projection.squash)
            if rank() == 0:
                (self.folder / disk.DESCRIPTION).mkdir(parents=True, exist_ok=True)
                for part in filter(
                    None, (info.config, info.tokenizer, info.image_inputs.processor if info.image_inputs else None)
                ):
                    part.save_pretrained(self.folder / disk.DESCRIPTION)
                info.generation_config.to_json_file(self.folder / disk.DESCRIPTION / "generation_config.json")
                bias = {} if projection.bias is None else {"bias": projection.bias}
                disk.write_tensors(self.folder / disk.HEAD, {"weight": projection.weight} | bias)
                disk.write_manifest(self.folder, manifest)
        return manifest

    @contextmanager
    def _scores(self, rows: list[Row]) -> Iterator[Projection]:
        with self.teacher.score(rows or [FILLER], frozenset({LOGITS})) as scores:
            with together():
                if scores.failure is not None:
                    raise scores.failure
            yield scores.projection

    def _shard(self, rows: list[Row], generate: bool, sampling: Sampling | None) -> dict[str, Tensor]:
        asked = rows if generate else []
        completions: list[list[int]] = []
        prompts = [disk.prompt_key(self.seen(row)) for row in asked]
        if sampling is not None:
            seed = derived_seed("cache", self.seed, b"".join(prompts).hex())
            completions = self.teacher.completions(asked, sampling, seed)
        if generate:
            rows = [row.completed(new, "teacher") for row, new in zip(rows, completions, strict=True)]
        rows = sorted(rows, key=lambda row: len(row.input_ids))
        with together():
            self.teacher.expect(rows)
        hidden = []
        for index in range(math.ceil(max(gathered([len(rows)])) / self.batch_size)):
            with self._scores(rows[index * self.batch_size : (index + 1) * self.batch_size]) as projection:
                hidden.append(projection.hidden.cpu())
        sizes = [len(row.supervised) for row in rows]
        tokens = torch.tensor([token for completion in completions for token in completion], dtype=torch.int32)
        return _table("hidden", [disk.row_key(self.seen(row)) for row in rows], sizes, torch.cat(hidden)) | _table(
            "completions", prompts, list(map(len, completions)), tokens
        )


def _table(kind: str, keys: list[bytes], sizes: list[int], values: Tensor) -> dict[str, Tensor]:
    return {
        kind: values,
        f"{kind}_keys": torch.tensor([list(key) for key in keys], dtype=torch.uint8).reshape(-1, 16),
        f"{kind}_ends": torch.tensor(list(accumulate(sizes)), dtype=torch.int64),
    }
