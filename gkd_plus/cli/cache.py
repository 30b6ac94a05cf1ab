"""`gkd-plus cache`. It needs no student, and has one teacher at a time."""

from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin
from datasets import Dataset
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from ..data.collator import RowCollator, RowReader
from ..distributed import on_first_rank, rank
from ..output.lock import locked
from ..setup.encoders import as_teacher_sees, encoder_of, prepared_rows, teacher_prompt
from ..setup.plan import Plan
from ..setup.sampling import sampling_of
from ..setup.sft_data import sft_splits
from ..setup.teacher_plan import TeacherPlan
from ..setup.teachers import fingerprint_of, separate_teacher
from ..teachers import cache_format
from ..teachers.cache_writer import CacheWriter
from ..teachers.cached import Split, splits_of
from ..teachers.prompted import PromptedTeacher
from .recipe import Recipe


def cache(recipe: Recipe) -> None:
    args = recipe.args
    if not args.teacher_cache_dir or not args.teacher_model_name_or_path:
        raise ValueError("Set `teacher_cache_dir`, the folder to write, and `teacher_model_name_or_path`.")
    if getattr(args, "lmbda", 0) > 0:
        raise ValueError("A cache cannot score the student's own samples. Set `lmbda: 0`.")
    if getattr(args, "align_tokenizers", False):
        raise ValueError("`align_tokenizers` cannot read a teacher cache. Train without one.")
    training, held_out = recipe.datasets()
    if not all(hasattr(data, "__len__") for data in (training, held_out) if data is not None):
        raise ValueError("A stream cannot be cached. Turn `dataset_streaming` off for this command.")
    root, args.teacher_cache_dir = Path(args.teacher_cache_dir), None
    plan = recipe.plan(training, held_out)
    for teacher in plan.teachers:
        if teacher.kind or (teacher.server is not None and not teacher.server.is_exact):
            raise ValueError(
                f"A cache holds the hidden states of a model that has a name, which {teacher.server or teacher.name} "
                "cannot fill it with. Name the model, and load it here or serve it for its hidden states."
            )
    splits = (_sft_splits if recipe.job == "sft" and not plan.student.eyes else _splits)(plan, training, held_out)
    one_batch = GradientAccumulationPlugin(num_steps=1)  # A launcher's `auto` is for Trainer alone.
    precision = {"mixed_precision": args.mixed_precision, "deepspeed_plugin": args.deepspeed_plugin}
    accelerator = Accelerator(gradient_accumulation_plugin=one_batch, **precision)
    with on_first_rank(locked(root, "teacher_cache_dir")):
        for teacher in plan.teachers:
            _write(plan, teacher, root / (teacher.id or ""), plan.splits_for(teacher, splits), accelerator)


def _write(plan: Plan, teacher: TeacherPlan, folder: Path, splits: list[Split], accelerator: Accelerator) -> None:
    assert teacher.info is not None
    built, prompt = separate_teacher(plan, teacher, accelerator), teacher_prompt(plan, teacher)
    built = built if prompt is None else PromptedTeacher(built, prompt)
    size, seed = plan.args.per_device_eval_batch_size, plan.args.seed
    writer = CacheWriter(
        folder, built, as_teacher_sees(plan, teacher), size, seed, teacher.served_context, plan.args.data_rules
    )
    manifest = writer.write(splits, teacher.info, fingerprint_of(teacher))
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
