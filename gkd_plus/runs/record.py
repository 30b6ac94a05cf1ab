"""What a checkpoint's run trained on, so that a resume with anything else can say so."""

import json
from pathlib import Path

import pyarrow.compute as pc
import xxhash
from datasets import Dataset
from peft import PeftModel
from torch import nn
from transformers import TrainingArguments

from ..data.formats import unpack
from ..data.prepare import Rows, own_cells
from ..distributed import world_size
from ..teachers import adapters
from ..teachers.identity import loaded_fingerprint

FILE, VERSION = "gkd_plus_run.json", 1
_OPTIONS = """
    divergence beta skew_alpha distill_temperature distill_weight ce_weight hidden_weight hidden_loss hidden_normalize
    hidden_layer_map encoder_hidden_layer_map attention_weight attention_layer_map task_weight similarity_scale pooling
    normalize loss_type router_aux_loss_coef lmbda seq_kd temperature max_new_tokens disable_dropout loss_on
    loss_top_k loss_add_tail teacher_model_kind teacher_update_rate teacher_sync_steps teacher_system_prompt
    use_privileged_context privileged_context_column teacher_prompt_template teacher_max_length align_tokenizers
    top_p top_k min_p repetition_penalty num_generations num_iterations distillation_mode distillation_is_clip
    reward_funcs reward_weights policy_weight scale_rewards epsilon epsilon_high chat_template_kwargs tools
    environment_factory max_tool_calling_iterations generation_kwargs shuffle_dataset processor_kwargs
    teacher_processor_kwargs fixed_shape_decoding micro_batch_tokens
    seed data_seed train_sampling_strategy load_best_model_at_end metric_for_best_model greater_is_better
""".split()
_TOKENS = ("input_ids", "labels", "prompt_ids")
_SAMPLED_ROWS = 1000


def run_settings(args: TrainingArguments, dataset: Rows) -> dict[str, str]:
    settings = {f"`{name}`": str(getattr(args, name)) for name in _OPTIONS if hasattr(args, name)}
    rows = args.per_device_train_batch_size * args.gradient_accumulation_steps * world_size()
    return settings | {"the number of rows in a step": str(rows), "the training data": _data_fingerprint(dataset)}


def base_settings(student: nn.Module) -> dict[str, str]:
    """An adapter's checkpoint does not hold its base, so it would load into any other of the same shape."""
    fingerprint = loaded_fingerprint(student, frozen_only=True) if isinstance(student, PeftModel) else None
    return {} if fingerprint is None else {"the checksum of the student's base": fingerprint}


def refuse_another_rank(checkpoint: Path, student: nn.Module) -> None:
    if isinstance(student, PeftModel) and (checkpoint / adapters.CONFIG).is_file():
        stored = json.loads((checkpoint / adapters.CONFIG).read_text()).get("r")
        if stored != (now := getattr(student.active_peft_config, "r", stored)):
            raise ValueError(
                f"The adapter in {checkpoint} has rank {stored}, and this run's has rank {now}. Set `lora_r` to "
                f"{stored}, or leave out `resume_from_checkpoint` to start afresh."
            )


def loaded_teacher_settings(teacher: nn.Module | None) -> dict[str, str]:
    fingerprint = None if teacher is None else loaded_fingerprint(teacher)
    return {} if fingerprint is None else {"the checksum of the loaded teacher": fingerprint}


def named_teacher_settings(fingerprint: dict[str, str]) -> dict[str, str]:
    """A teacher may be moved, and may be live in one run and cached in the next."""
    settings = {
        f"the teacher's {key}": fingerprint[key] for key in ("dtype", "quantization", "options") if key in fingerprint
    }
    return settings | ({"the checksum of the teacher": fingerprint["content"]} if "content" in fingerprint else {})


def column_settings(dataset: Rows, columns: list[str]) -> dict[str, str]:
    """Of the columns that only a teacher reads, in evenly spaced rows."""
    if not columns or not isinstance(dataset, Dataset):
        return {}
    rows = [unpack(own_cells(dataset[i])) for i in range(0, len(dataset), max(1, len(dataset) // _SAMPLED_ROWS))]
    digests = {name: xxhash.xxh3_64_hexdigest(repr([row.get(name) for row in rows]).encode()) for name in columns}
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


def write_record(checkpoint: Path, settings: dict[str, str]) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / FILE).write_text(json.dumps({"format_version": VERSION, "settings": settings}, indent=1))


def changes_since(checkpoint: Path, settings: dict[str, str]) -> list[str]:
    """A checkpoint of the first release has no record, and shows none."""
    try:
        stored = json.loads((checkpoint / FILE).read_text())["settings"]
    except (OSError, ValueError, KeyError):
        return []
    return [
        f"{name} was {stored[name]} and is now {now}" for name, now in settings.items() if stored.get(name, now) != now
    ]
