"""What a checkpoint's run trained on, so that a resume with anything else is refused or named."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow.compute as pc
import xxhash
from datasets import Dataset
from peft import PeftModel
from torch import nn
from transformers import TrainingArguments

from ..config.declaring import OnResume, declared
from ..config.plan import Plan
from ..config.teacher_entries import SETTINGS, TeacherEntry
from ..core import data_rules
from ..core.distributed import note, world_size
from ..core.formats import read_versioned, versioned
from ..core.secrets import PROMPTS, without_secrets
from ..data.formats import unpack
from ..data.prepare import Rows, own_cells
from ..models.loading.identity import loaded_fingerprint, teacher_fingerprint
from .resuming import refusal

FILE = "gkd_plus_run.json"
# The libraries' options that say which data, optimizer and schedule it is. Ours declare what a resume makes of them.
_FIXED = """
    seed data_seed train_sampling_strategy shuffle_dataset optim optim_args learning_rate weight_decay
    adam_beta1 adam_beta2 adam_epsilon lr_scheduler_type lr_scheduler_kwargs warmup_steps
""".split()
# Those that take effect from the resumed step on, as if a callback had scheduled them.
_FREE = """
    loss_type router_aux_loss_coef generation_kwargs load_best_model_at_end metric_for_best_model greater_is_better
""".split()
_LENGTH, _DATA, _CHECKSUM = "the length of the schedule", "the training data", "a text with the checksum "
_OWN_PARTS = "the checksum of `terms`, `rollout` and the teachers' `weight` and `options`"
_TOKENS = ("input_ids", "labels", "prompt_ids")
_SAMPLED_ROWS = 1000


def _recorded(args: TrainingArguments, on_resume: OnResume) -> list[str]:
    return [name for name, about in declared(type(args)) if about.on_resume == on_resume]


def run_settings(args: TrainingArguments, dataset: Rows) -> dict[str, str]:
    names = *_FIXED, *_FREE, *_recorded(args, "refuse"), *_recorded(args, "note")
    options = {name: getattr(args, name) for name in names if hasattr(args, name)}
    shown = without_secrets(options) | {name: options[name] for name in PROMPTS if name in options}
    settings = _with_prompts_hashed({f"`{name}`": _text(name, x) for name, x in shown.items()})
    if not settings["`lr_scheduler_type`"].startswith("constant"):
        settings[_LENGTH] = f"{args.max_steps:,} steps" if args.max_steps > 0 else f"{args.num_train_epochs:g} epochs"
    rows = args.per_device_train_batch_size * args.gradient_accumulation_steps * world_size()
    return settings | {"the number of rows in a step": str(rows), _DATA: _data_fingerprint(dataset)}


def _text(name: str, value: object) -> str:
    """A class of the user's own may have moved."""
    return str(value).rpartition(":")[2] if name == "divergence" else str(getattr(value, "value", value))


def _with_prompts_hashed(settings: dict[str, str]) -> dict[str, str]:
    """A checkpoint may be uploaded."""
    texts = {name: settings.get(name, "None") for name in (f"`{option}`" for option in PROMPTS)}
    plain = {name: text for name, text in texts.items() if text != "None" and not text.startswith(_CHECKSUM)}
    return settings | {name: _CHECKSUM + xxhash.xxh3_64_hexdigest(text.encode()) for name, text in plain.items()}


def base_settings(student: nn.Module) -> dict[str, str]:
    """An adapter's checkpoint does not hold its base, so it would load into any other of the same shape."""
    if not isinstance(student, PeftModel):
        return {"the kind of student": "a whole model"}
    config = student.active_peft_config
    settings = {"the kind of student": "an adapter"}
    if (fingerprint := loaded_fingerprint(student, frozen_only=True)) is not None:
        return settings | {"the checksum of the student's base": fingerprint}
    name = config.base_model_name_or_path or ""  # Its weights are sharded already.
    has_weights = name and any(Path(name).glob("*.safetensors"))
    return settings | {"the student's base": teacher_fingerprint(name, {})["content"] if has_weights else name}


def loaded_teacher_settings(teacher: nn.Module | None) -> dict[str, str]:
    fingerprint = None if teacher is None else loaded_fingerprint(teacher)
    return {} if fingerprint is None else {"the checksum of the loaded teacher": fingerprint}


def teacher_settings(plan: Plan, dataset: Rows) -> dict[str, str]:
    """A teacher may be moved, and may be live in one run and cached in the next."""
    settings = _column_settings(dataset, [name for check in plan.teacher.row_checks(plan) for name in check.columns])
    ids = [entry.id for entry in plan.entries]
    for number, source in enumerate(plan.sources):
        entry, fingerprint = source.entry, source.fingerprint()
        own = {
            f"the teacher's {key}": fingerprint[key]
            for key in ("dtype", "quantization", "options")
            if key in fingerprint
        }
        own |= {"the checksum of the teacher": fingerprint["content"]} if "content" in fingerprint else {}
        own |= loaded_teacher_settings(entry.model if isinstance(entry.model, nn.Module) else None)
        which = f" (number {number + 1})" if ids.count(entry.id) > 1 else "" if entry.id is None else f" (`{entry.id}`)"
        settings |= {name + which: value for name, value in own.items()}
    own_parts = [plan.args.terms, plan.args.rollout, _weights_and_options(plan.listed)]
    settings |= {"the list of teachers": _outline(plan.listed), _OWN_PARTS: _checksum(own_parts)}
    return settings | _as_flat_options(plan.entries) if plan.args.teachers else settings


def _outline(entries: Sequence[TeacherEntry]) -> str:
    """Their ids, their classes and how they nest."""
    described = []
    for entry in entries:
        words = [entry.id and f"`{entry.id}`:", entry.import_path and entry.import_path.rpartition(":")[2]]
        words += [_outline(entry.teachers) if entry.teachers else entry.kind or "a teacher"]
        described.append(" ".join(filter(None, words)))
    return f"[{', '.join(described)}]"


def _weights_and_options(entries: Sequence[TeacherEntry]) -> list[object]:
    return [(entry.weight, entry.options, _weights_and_options(entry.teachers)) for entry in entries]


def _as_flat_options(entries: Sequence[TeacherEntry]) -> dict[str, str]:
    """So that a teacher is the same, whether `teachers` or the flat options name it."""
    kinds = {entry.id: entry.kind for entry in entries if entry.kind}
    options: dict[str, object] = {"teacher_model_kind": kinds.get(None, kinds or None)}
    for name in ("system_prompt", "prompt_template", "use_privileged_context", "privileged_context_column"):
        values = [getattr(entry, name) for entry in entries]
        options[SETTINGS[name].metadata["flat"]] = values[0] if len(set(values)) == 1 else values
    return _with_prompts_hashed({f"`{name}`": str(value) for name, value in options.items()})


def _checksum(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())


def _column_settings(dataset: Rows, columns: list[str]) -> dict[str, str]:
    """Of the columns that only a teacher reads, in evenly spaced rows."""
    if not columns or not isinstance(dataset, Dataset):
        return {}
    rows = [unpack(own_cells(dataset[i])) for i in range(0, len(dataset), max(1, len(dataset) // _SAMPLED_ROWS))]
    digests = {name: _checksum([row.get(name) for row in rows]) for name in columns}
    return {f"the checksum of the column `{name}`": digest for name, digest in digests.items()}


def _data_fingerprint(dataset: Rows) -> str:
    """Of all the tokens in a table, and of some rows of any other. Of the rest, only its length is known."""
    if not isinstance(dataset, Dataset):
        return f"{len(dataset):,} rows" if hasattr(dataset, "__len__") else "a stream"
    digest, plain = xxhash.xxh3_64(), dataset.with_format(None)
    if names := [name for name in _TOKENS if getattr(dataset.features.get(name), "feature", None) is not None]:
        for table in plain.select_columns(names).with_format("arrow").iter(1000):
            for name in names:
                digest.update(pc.list_flatten(table[name], recursive=True).to_numpy().astype("int64").tobytes())
    else:
        some = plain.select(range(0, len(plain), max(1, len(plain) // _SAMPLED_ROWS)))
        for table in some.with_format("arrow").iter(16):
            digest.update(repr(table.to_pydict()).encode())
    return f"{len(dataset):,} rows with the checksum {digest.hexdigest()}"


def write_record(checkpoint: Path, settings: dict[str, str], rules: int) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / FILE).write_text(versioned({data_rules.KEY: rules, "settings": settings}, indent=1))


def rules_of_checkpoint(checkpoint: Path) -> int:
    return data_rules.rules_in_file(checkpoint / FILE)


def compare_with_record(checkpoint: Path, args: TrainingArguments, settings: dict[str, str]) -> None:
    """A checkpoint of the first release has no record, and shows no change."""
    if (record := read_versioned(checkpoint / FILE)) is None:
        return
    stored = _with_prompts_hashed(record["settings"])
    changed = [name for name, now in settings.items() if stored.get(name, now) != now]
    changes = {name: f"{name} was {stored[name]} and is now {settings[name]}" for name in changed}
    free = (*(f"`{name}`" for name in (*_FREE, *_recorded(args, "note"))), _LENGTH, _OWN_PARTS, "the teacher's dtype")
    # An earlier release made other tokens of some rows, which no option can bring back.
    free = free if data_rules.KEY in record else (*free, _DATA)
    if refused := [text for name, text in changes.items() if not name.startswith(free)]:
        raise refusal(checkpoint, "; ".join(refused), "Put that back as it was.")
    if changes:
        note(f"This run differs from the one that saved {checkpoint}: {'; '.join(changes.values())}.")
