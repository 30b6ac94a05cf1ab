"""What is left of a recipe for distilling when the student only fine-tunes."""

from dataclasses import fields
from typing import Any

from ...config.sampling_options import RewardOptions
from ...wiring.unused_options import WITHOUT_A_STEP, WITHOUT_A_TEACHER

_OF_DISTILLING = {name for need in (*WITHOUT_A_STEP, *WITHOUT_A_TEACHER) for name in need.names.split()}
_OF_DISTILLING |= {"seq_kd", "temperature", *(each.name for each in fields(RewardOptions))}
_OF_DISTILLING -= {"processor_kwargs", "max_image_pixels", "fetch_image_urls", "lora_vision_tower"}


def as_fine_tuning(options: dict[str, Any]) -> dict[str, Any]:
    """It draws no samples while it trains, so the loss takes the place of their score."""
    kept = {name: x for name, x in options.items() if name not in _OF_DISTILLING and not name.startswith("teacher")}
    if "sample_" in str(kept.get("metric_for_best_model")):
        del kept["metric_for_best_model"]
        kept.pop("greater_is_better", None)
    return kept
