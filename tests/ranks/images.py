"""Scenarios with images."""

from tests import seeing
from tests.ranks.setting import outcome


def _with_images(at, kind, **options):
    """In order, so that one rank's micro-batch has images where the other's has none."""
    options |= {"lmbda": 0.5, "temperature": 0.0, "teacher_sharding": "shard", "gradient_accumulation_steps": 2}
    options |= {"train_sampling_strategy": "sequential"}
    options["trainer"] = options.get("trainer", {}) | {"eval_dataset": seeing.rows([0, 0, 1])}
    return outcome(at.gkd(kind, f"{kind}_teacher", seeing.rows([1, 2, 0, 0, 0, 1, 0, 0, 1]), **options))


def images_while_sampling_sharded(at):
    """The rate makes the update large enough that the rounding of the weights themselves stays below the limit."""
    return _with_images(at, "qwen3_vl", learning_rate=0.8, seq_kd=True, ds3_gather_for_generation=False)


def images_with_lora(at):
    return _with_images(at, "idefics3", trainer=at.lora())


def images_with_a_trained_tower(at):
    return _with_images(at, "gemma3")
