"""TRL's script arguments, with what a script for TRL 0.23 expects of them."""

from dataclasses import dataclass

import torch
import trl
from accelerate import PartialState
from trl import get_peft_config, get_quantization_config

from ...config.declaring import option
from ...config.sampling_options import EVAL_GROUP_BY, EVAL_METRICS

__all__ = ["ModelConfig", "ScriptArguments", "get_kbit_device_map", "get_peft_config", "get_quantization_config"]


@dataclass
class ModelConfig(trl.ModelConfig):
    """TRL's options for the student, with `torch_dtype` and `trust_remote_code`."""

    torch_dtype: str | None = option(None, "The older name of `dtype`.")
    trust_remote_code: bool = option(False, "Allow models that bring their own code.")

    def __post_init__(self) -> None:
        self.dtype: str | None = self.torch_dtype or self.dtype
        self.torch_dtype = self.dtype
        super().__post_init__()


@dataclass
class ScriptArguments(trl.ScriptArguments):
    """TRL's options for the data, and ours for held-out rows and their scores."""

    eval_dataset_name: str | None = option(None, "A separate file or data set to evaluate on.")
    max_train_samples: int | None = option(None, "Use only the first so many training rows.")
    max_eval_samples: int | None = option(None, "Use only the first so many evaluation rows.")
    eval_datasets: dict[str, str] | str | None = option(
        None, "{name: file}. [Further sets](evaluation.md#several-sets) that the saved student is scored on."
    )
    validation_half: bool = option(
        False,
        "Evaluate on half of the held-out prompts while training, and give the verdict on the others. "
        "`load_best_model_at_end` turns it on.",
    )
    forgetting_check: str | None = option(
        None,
        "`true`, or a file of prompts outside the task, to see [how far the student moved](evaluation.md#forgetting).",
    )
    require: dict[str, float] | str | None = option(
        None,
        "{metric: lower bound}. `gkd-plus eval` fails if the student [misses one](evaluation.md#gating-a-release).",
    )


def get_kbit_device_map() -> dict[str, int] | None:
    """The device map that puts a quantized model on this rank's accelerator."""
    return {"": PartialState().local_process_index} if torch.accelerator.is_available() else None


@dataclass
class SampleArguments:
    """For the `sft` job, whose trainer never samples. The command measures the saved student instead."""

    eval_metrics: list[str] | None = option(None, EVAL_METRICS)
    eval_group_by: str | None = option(None, EVAL_GROUP_BY)
    max_new_tokens: int = option(128, "The most tokens in a sample.")
