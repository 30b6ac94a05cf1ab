"""Knowledge distillation for TRL: right on any number of ranks, fast and small."""

from importlib import import_module
from typing import Any

# Loaded on first use, so that the losses need torch alone and sentence-transformers stays an extra.
_HOMES = {
    "GKDConfig": ".trainers.gkd",
    "GKDTrainer": ".trainers.gkd",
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
    "LogCompletionsCallback": ".trainers.callbacks",
    "TrlParser": ".cli.parser",
    "ModelConfig": ".cli.arguments",
    "ScriptArguments": ".cli.arguments",
    "get_kbit_device_map": ".cli.arguments",
    "get_peft_config": ".cli.arguments",
    "get_quantization_config": ".cli.arguments",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
