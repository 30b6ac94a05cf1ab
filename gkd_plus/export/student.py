"""The whole model that a folder stands for."""

from pathlib import Path

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel

from ..models.loading.adapters import find_adapter
from ..models.loading.compatibility import ModelInfo, describe
from ..models.loading.kinds import embedder_type, job_for
from ..models.tying import merged


def saved_student(folder: str) -> ModelInfo:
    """A run's `merged/` if it has one. Only a causal model of text passes."""
    if Path(folder).is_dir() and not any(Path(folder).glob("*config.json")):
        raise ValueError(f"There is no saved model in {folder}. Give the `output_dir` of a run that has finished.")
    is_merged = Path(folder, "adapter_config.json").is_file() and Path(folder, "merged/config.json").is_file()
    info = describe(str(Path(folder, "merged")) if is_merged else folder, None)
    config = info.config
    is_causal = job_for(config, bool(embedder_type(folder, None)), None) == "gkd"
    if not is_causal or info.takes_images or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"Only causal models of text are exported, and this is a {config.model_type} model.")
    if info.tokenizer is None:
        raise ValueError(f"{folder} has no tokenizer. Save the student's into it.")
    return info


def load_whole(info: ModelInfo) -> PreTrainedModel:
    """On the CPU, with any adapter merged, and with all the stop tokens of its training."""
    adapter = find_adapter(info.name, {"dtype": torch.float32})  # In 16 bits, the merge would round an update away.
    load = AutoModelForCausalLM.from_pretrained
    model = merged(adapter.load(load, trainable=False)) if adapter else load(info.name)
    model.generation_config.eos_token_id = list(dict.fromkeys(info.stop_ids)) or None
    return model.eval()
