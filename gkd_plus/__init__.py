"""Knowledge distillation for TRL: right on any number of ranks, fast and small."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .callbacks import LogCompletionsCallback
    from .cli.arguments import (
        ModelConfig,
        ScriptArguments,
        get_kbit_device_map,
        get_peft_config,
        get_quantization_config,
    )
    from .cli.parser import TrlParser
    from .data.collator import AlignmentCollator
    from .losses.functional import divergence_loss, fused_divergence_loss
    from .models.shrink import shrink_model
    from .trainers.adaptor import AdaptorConfig, AdaptorTrainer
    from .trainers.distillation import DistillationConfig, DistillationTrainer
    from .trainers.embedding import EmbeddingConfig, EmbeddingTrainer
    from .trainers.gkd import GKDConfig, GKDTrainer
    from .trainers.seq2seq import Seq2SeqGKDConfig, Seq2SeqGKDTrainer
    from .trainers.sft import SFTConfig, SFTTrainer

# Loaded on first use, so that the losses need torch alone and sentence-transformers stays an extra.
_HOMES = {
    "GKDConfig": ".trainers.gkd",
    "GKDTrainer": ".trainers.gkd",
    "DistillationConfig": ".trainers.distillation",
    "DistillationTrainer": ".trainers.distillation",
    "SFTConfig": ".trainers.sft",
    "SFTTrainer": ".trainers.sft",
    "Seq2SeqGKDConfig": ".trainers.seq2seq",
    "Seq2SeqGKDTrainer": ".trainers.seq2seq",
    "EmbeddingConfig": ".trainers.embedding",
    "EmbeddingTrainer": ".trainers.embedding",
    "AdaptorConfig": ".trainers.adaptor",
    "AdaptorTrainer": ".trainers.adaptor",
    "AlignmentCollator": ".data.collator",
    "divergence_loss": ".losses.functional",
    "fused_divergence_loss": ".losses.functional",
    "shrink_model": ".models.shrink",
    "LogCompletionsCallback": ".callbacks",
    "TrlParser": ".cli.parser",
    "ModelConfig": ".cli.arguments",
    "ScriptArguments": ".cli.arguments",
    "get_kbit_device_map": ".cli.arguments",
    "get_peft_config": ".cli.arguments",
    "get_quantization_config": ".cli.arguments",
}
__all__ = [
    "AdaptorConfig",
    "AdaptorTrainer",
    "AlignmentCollator",
    "DistillationConfig",
    "DistillationTrainer",
    "EmbeddingConfig",
    "EmbeddingTrainer",
    "GKDConfig",
    "GKDTrainer",
    "LogCompletionsCallback",
    "ModelConfig",
    "SFTConfig",
    "SFTTrainer",
    "ScriptArguments",
    "Seq2SeqGKDConfig",
    "Seq2SeqGKDTrainer",
    "TrlParser",
    "divergence_loss",
    "fused_divergence_loss",
    "get_kbit_device_map",
    "get_peft_config",
    "get_quantization_config",
    "shrink_model",
]

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
