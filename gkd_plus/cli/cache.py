"""`gkd-plus cache`. It needs no student, and has one teacher at a time."""

from pathlib import Path

from accelerate.utils.memory import clear_device_cache
from datasets import Dataset
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from ..config.encoders import encoder_of, prepared_rows
from ..config.options import TokenArguments
from ..config.plan import Plan
from ..config.specs import Loaded
from ..config.teacher_entries import read_entries, sources_of
from ..core._compat import shadowed
from ..core.distributed import on_first_rank, rank
from ..core.launch import lone_accelerator
from ..data.batching.collator import RowCollator, RowReader
from ..generation.of_plan import sampling_of
from ..output.lock import locked
from ..teachers.cache import format as cache_format
from ..teachers.cache.reader import Split, splits_of
from ..teachers.cache.writer import CacheWriter
from ..teachers.spec import Reader
from ..trainers.sft_rows import sft_splits
from ..wiring.parts import loaded_with
from .recipes.recipe import Recipe


def cache(recipe: Recipe) -> None:
    _folders(recipe.args)
    recipe.datasets()
    fill_cache(recipe)


def _folders(args: TokenArguments) -> list[Path | None]:
    """Each teacher's."""
    with shadowed(args, "teacher_cache_dir", None):
        sources = list(sources_of(read_entries(args)))
    if not args.teacher_cache_dir or not sources:
        raise ValueError("Set `teacher_cache_dir`, the folder to write, and `teacher_model_name_or_path`.")
    if getattr(args, "lmbda", 0) > 0:
        raise ValueError("A cache cannot score the student's own samples. Set `lmbda: 0`.")
    if any(entry.align_tokenizers for entry in sources):
        raise ValueError("`align_tokenizers` cannot read a teacher cache. Train without one.")
    return [entry.cache for entry in sources_of(read_entries(args))]


def fill_cache(recipe: Recipe) -> None:
    """For a recipe whose data are open."""
    folder, folders = Path(recipe.args.teacher_cache_dir), _folders(recipe.args)
    with shadowed(recipe.args, "teacher_cache_dir", None):
        _fill(recipe, folder, folders)
    clear_device_cache(garbage_collection=True)


def _fill(recipe: Recipe, folder: Path, folders: list[Path | None]) -> None:
    args, training, held_out = recipe.args, recipe.rows.train, recipe.rows.watched
    if not all(hasattr(data, "__len__") for data in (training, held_out) if data is not None):
        raise ValueError("A stream cannot be cached. Turn `dataset_streaming` off for this command.")
    plan = recipe.plan(training, held_out)
    for source in (each for each in plan.sources if each.entry.kind or not each.is_whole):
        raise ValueError(
            f"A cache holds the hidden states of a model that has a name, which {source.name} cannot fill it with. "
            "Name the model, and load it here or serve it for its hidden states."
        )
    splits = (_sft_splits if recipe.job == "sft" and not plan.student.image_inputs else _splits)(
        plan, training, held_out
    )
    loaded = loaded_with(plan, None, lone_accelerator(args))
    with on_first_rank(locked(folder, "teacher_cache_dir")):
        for route, own in zip(plan.teacher.routes(), folders, strict=True):
            if own is not None:
                _write(plan, route.reader, own, [split.keeping(route.takes) for split in splits], loaded)


def _write(plan: Plan, reader: Reader, folder: Path, splits: list[Split], loaded: Loaded) -> None:
    source, args = reader.source, plan.args
    assert source.info is not None
    size, rules = args.per_device_eval_batch_size, args.data_rules
    writer = CacheWriter(
        folder, reader.build(plan, loaded), reader.seen(plan), size, args.seed, source.served_context, rules
    )
    manifest = writer.write(splits, source.info, source.fingerprint())
    if rank() == 0:
        tokens = sum(cache_format.stored_tokens(folder / name) for name in manifest["shards"])
        size = sum((folder / name).stat().st_size for name in manifest["shards"])
        head = (folder / cache_format.HEAD).stat().st_size
        each = size / max(tokens, 1)
        print(f"{folder}: {tokens:,} tokens at {each:,.0f} bytes per token, and a head of {head / 2**20:,.1f} MiB.")


def _splits(plan: Plan, training: Dataset, held_out: Dataset | None) -> list[Split]:
    reader = RowReader(RowCollator(encoder_of(plan, training=False), plan.batches), plan.batches)
    sampling = sampling_of(plan, plan.student.generation_config) if plan.generation and plan.args.seq_kd else None
    return splits_of(prepared_rows(plan, training, "train"), prepared_rows(plan, held_out, "eval"), reader, sampling)


def _sft_splits(plan: Plan, training: Dataset, held_out: Dataset | None) -> list[Split]:
    reader = RowReader(DataCollatorForLanguageModeling(plan.batches.pad_id), plan.batches)
    return splits_of(*sft_splits(plan, training, held_out), reader, None)
