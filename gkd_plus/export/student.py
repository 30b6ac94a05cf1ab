"""The whole model that a folder stands for."""

import ast
import json
import re
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel

from ..models.loading.adapters import find_adapter
from ..models.loading.compatibility import ModelInfo, describe
from ..models.loading.kinds import embedder_type, job_for
from ..models.tying import merged
from ..report.stored import read_models


def setting_of(run: Path, name: str) -> Any:
    """An option that the run has recorded. One that is no plain value stays text."""
    text = read_models(run).get("settings", {}).get(f"`{name}`", "None")
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def saved_student(folder: str, run: Path | None = None, kwargs: dict[str, Any] | None = None) -> ModelInfo:
    """A run's `merged/` if it has one, as that `run` has trained it. Only a causal model of text passes."""
    if Path(folder).is_dir() and not any(Path(folder).glob("*config.json")):
        raise ValueError(f"There is no saved model in {folder}. Give the `output_dir` of a run that has finished.")
    is_merged = Path(folder, "adapter_config.json").is_file() and Path(folder, "merged/config.json").is_file()
    name, kwargs = str(Path(folder, "merged")) if is_merged else folder, dict(kwargs or {})
    if adapter := find_adapter(name, kwargs):
        loading = str(run and setting_of(run, "model_init_kwargs"))
        dtype, revision = re.search(r"b?float16", loading), re.search(r"'revision': '([^']+)'", loading)
        kwargs |= {"dtype": getattr(torch, dtype[0] if dtype else "float32"), "revision": revision and revision[1]}
    try:
        info = describe(name, kwargs)
    except OSError as error:
        base = f"The adapter's base is {adapter.base}, from where it was trained. " if adapter else ""
        raise OSError(f"{base}{error}") from None
    config = info.config
    is_causal = job_for(config, bool(embedder_type(folder, None)), None) == "gkd"
    if not is_causal or info.takes_images or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"Only causal models of text are exported, and this is a {config.model_type} model.")
    if info.tokenizer is None:
        raise ValueError(f"{folder} has no tokenizer. Save the student's into it.")
    if run and info.tokenizer.chat_template and isinstance(fixed := setting_of(run, "chat_template_kwargs"), dict):
        lines = (f"{{%- set {key} = {'none' if x is None else json.dumps(x)} %}}" for key, x in fixed.items())
        info.tokenizer.chat_template = "".join(lines) + info.tokenizer.get_chat_template()
    return info


def load_whole(info: ModelInfo) -> PreTrainedModel:
    """On the CPU, with any adapter merged, and with all the stop tokens of its training."""
    kwargs, load = info.homes[0][1], AutoModelForCausalLM.from_pretrained
    adapter = find_adapter(info.name, kwargs)
    model = merged(adapter.load(load, trainable=False)) if adapter else load(info.name, **kwargs)
    model.generation_config.eos_token_id = list(dict.fromkeys(info.stop_ids)) or None
    return model.eval()
