"""Keeps the prompts of evaluation apart from those of training, by a hash of each prompt."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from datasets import Dataset

from ..losses.functional import IGNORE
from ..vision.pictures import Picture
from ..vision.reading import ImageReader
from .formats import Example, Item
from .prepare import Rows, is_prepared, own_cells, rows_at_once, undecoded

_MOST_COMPARED = 10_000

Key = Callable[[Item], str]


def key_of(*parts: Any) -> str:
    text = json.dumps(parts, sort_keys=True, default=repr)
    return xxhash.xxh3_64_hexdigest(text.encode())


def prompt_key(row: Item, columns: Mapping[str, str] | None, text_field: str = "text") -> str:
    """It is the same in any format, and whatever the answer. A blank row has an empty one.

    A conversation also answers earlier prompts. Their keys follow its own, each after a space.
    """
    with suppress(ValueError, OSError):  # Encoding will name such a row.
        if (example := ImageReader(fetches=True).read(row, columns, text_field)) is None:
            return ""
        keys = [key_of(list(map(_image_key, example.images)))]
        for part in _asked(example):
            keys.append(key_of(keys[-1], part))
        roles = [turn["role"] for turn in example.messages or ()]
        return " ".join([keys[-1], *(key for key, role in zip(keys[:-1], roles, strict=False) if role == "assistant")])
    return key_of(repr(row))


def own(key: str) -> str:
    """That of the row's last prompt alone."""
    return key.partition(" ")[0]


def _image_key(image: Picture) -> str:
    """Nothing is fetched or decoded for it."""
    source = image.source.read_bytes() if isinstance(image.source, Path) else image.source
    if isinstance(source, str):
        return source
    return xxhash.xxh3_64_hexdigest(source if isinstance(source, bytes) else source.tobytes())


def _asked(example: Example) -> list[Any]:
    if example.input_ids is not None:
        ids, labels = example.input_ids, example.labels or []
        unlabelled = [token for token, label in zip(ids, labels, strict=False) if label == IGNORE]
        return [unlabelled if len(labels) == len(ids) and len(unlabelled) > 1 else ids]
    if example.messages is None:
        return [" ".join((example.prompt or example.text or "").split())]
    turns = list(example.messages[: example.prompt_turns])
    while turns[-1]["role"] == "assistant":
        turns.pop()
    return [" ".join(turn["content"].split()) for turn in turns]


def keys_of(dataset: Rows, key: Key) -> list[str]:
    if not isinstance(dataset, Dataset) or not len(dataset):
        return list(map(key, undecoded(dataset)))
    options = {"remove_columns": dataset.column_names, "writer_batch_size": rows_at_once(dataset)}
    return undecoded(dataset).map(lambda row: {"key": key(row)}, desc="Hashing prompts", **options)["key"][:]


def chosen(keys: Collection[str], size: float) -> set[str]:
    """The prompts to hold out. Whether one is among a share depends on it alone, so the data may grow."""
    ordered = sorted(set(map(own, keys)) - {""})
    count = sum(int(key, 16) < size * 2**64 for key in ordered) if size < 1 else int(size)
    if len(ordered) < 2 or not 0 < size < len(ordered):
        raise ValueError(
            f"`test_split_size` is {size:g}, and the data have {len(ordered):,} different prompts. Give a share below "
            "1 or a smaller count, and data with at least 2 prompts."
        )
    return set(ordered[: min(max(1, count), len(ordered) - 1)])


def by_group(keys: list[str], groups: list[str]) -> dict[str, list[str]]:
    """Each group's prompts, in the order of their hashes."""
    found: dict[str, set[str]] = {}
    for key, group in zip(map(own, keys), groups, strict=True):
        if key:
            found.setdefault(group, set()).add(key)
    return {group: sorted(prompts) for group, prompts in sorted(found.items())}


def covering(held: set[str], groups: Mapping[str, list[str]]) -> set[str]:
    """With one more prompt of each group that has none held out, unless that is its only one."""
    return held | {prompts[0] for prompts in groups.values() if len(prompts) > 1 and held.isdisjoint(prompts)}


def keeping(dataset: Dataset, keys: list[str], keep: Callable[[str], bool]) -> Dataset:
    places = [place for place, key in enumerate(keys) if keep(key)]
    return dataset if len(places) == len(keys) else dataset.select(places)


def shared_prompts(train: Rows, held_out: Rows, key: Key) -> int:
    """How many rows of `held_out` ask what a training row asks. Both are prepared, and only tables are compared."""
    if not all(isinstance(each, Dataset) and is_prepared(each) for each in (train, held_out)):
        return 0
    asked = set(_hashed_ids(held_out))
    alike = [place for place, ids in enumerate(_hashed_ids(train)) if ids in asked]
    # Rows with the same tokens may still differ in their images.
    trained = {key(own_cells(item)) for item in undecoded(train.select(alike[:_MOST_COMPARED]))} if alike else set()
    return sum(key(own_cells(item)) in trained for item in undecoded(held_out)) if trained else 0


def _hashed_ids(dataset: Dataset) -> Iterator[int]:
    for table in dataset.select_columns("prompt_ids").with_format("arrow").iter(1000):
        yield from (hash(ids.tobytes()) for ids in table["prompt_ids"].to_numpy())
