"""Knowledge distillation for TRL: right on any number of ranks, fast and small."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .cli.recipes.arguments import (
        ModelConfig,
        ScriptArguments,
        get_kbit_device_map,
        get_peft_config,
        get_quantization_config,
    )
    from .cli.recipes.parser import TrlParser
    from .data.batching.collator import AlignmentCollator
    from .losses.divergences import Divergence
    from .losses.functional import divergence_loss, fused_divergence_loss
    from .losses.single_pass import single_pass_loss
    from .losses.targets import Projection
    from .models.shrink import shrink_model
    from .trainers.adaptor import AdaptorConfig, AdaptorTrainer
    from .trainers.callbacks import LogCompletionsCallback
    from .trainers.classifier import ClassifierConfig, ClassifierTrainer
    from .trainers.distillation import DistillationConfig, DistillationTrainer
    from .trainers.embedding import EmbeddingConfig, EmbeddingTrainer
    from .trainers.gkd import GKDConfig, GKDTrainer
    from .trainers.seq2seq import Seq2SeqGKDConfig, Seq2SeqGKDTrainer
    from .trainers.sft import SFTConfig, SFTTrainer
    from .types import COMPLETIONS, LOGITS, Packed, Rollout, Row, Scores, Teacher, Term, count_targets, layer_name

# Loaded on first use, so that the losses need torch alone and sentence-transformers stays an extra.
_NAMES = {
    ".cli.recipes.arguments": "ModelConfig ScriptArguments get_kbit_device_map get_peft_config get_quantization_config",
    ".cli.recipes.parser": "TrlParser",
    ".data.batching.collator": "AlignmentCollator",
    ".losses.divergences": "Divergence",
    ".losses.functional": "divergence_loss fused_divergence_loss",
    ".losses.single_pass": "single_pass_loss",
    ".losses.targets": "Projection",
    ".models.shrink": "shrink_model",
    ".trainers.adaptor": "AdaptorConfig AdaptorTrainer",
    ".trainers.callbacks": "LogCompletionsCallback",
    ".trainers.classifier": "ClassifierConfig ClassifierTrainer",
    ".trainers.distillation": "DistillationConfig DistillationTrainer",
    ".trainers.embedding": "EmbeddingConfig EmbeddingTrainer",
    ".trainers.gkd": "GKDConfig GKDTrainer",
    ".trainers.seq2seq": "Seq2SeqGKDConfig Seq2SeqGKDTrainer",
    ".trainers.sft": "SFTConfig SFTTrainer",
    ".types": "COMPLETIONS LOGITS Packed Rollout Row Scores Teacher Term count_targets layer_name",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
# Type checkers need this list as it is written.
__all__ = [
    "AdaptorConfig", "AdaptorTrainer", "AlignmentCollator", "COMPLETIONS", "ClassifierConfig", "ClassifierTrainer",
    "DistillationConfig", "DistillationTrainer", "Divergence", "EmbeddingConfig", "EmbeddingTrainer", "GKDConfig",
    "GKDTrainer", "LOGITS", "LogCompletionsCallback", "ModelConfig", "Packed", "Projection", "Rollout", "Row",
    "SFTConfig", "SFTTrainer", "Scores", "ScriptArguments", "Seq2SeqGKDConfig", "Seq2SeqGKDTrainer", "Teacher", "Term",
    "TrlParser", "count_targets", "divergence_loss", "fused_divergence_loss", "get_kbit_device_map", "get_peft_config",
    "get_quantization_config", "layer_name", "shrink_model", "single_pass_loss",
]  # fmt: skip

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
