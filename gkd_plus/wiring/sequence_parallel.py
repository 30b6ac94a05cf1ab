"""What `sequence_parallel_size` needs of a run."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from transformers import PreTrainedConfig

from ..config.plan import Plan
from ..config.specs import Spec
from ..models.fast.row_attention import NAMES
from ..models.layers import is_hybrid
from ..models.loading.compatibility import ModelInfo
from ..models.longrope import longrope_threshold
from .fast_paths import obstacle_to_splitting, teachers_in_the_job

_OPTION = "`sequence_parallel_size`"


class SequenceParallel(Spec):
    TITLE = _OPTION
    REFUSALS = {
        f"{_OPTION} needs DeepSpeed, whatever shards the weights: `pip install 'gkd-plus[deepspeed]'`.": (
            lambda _, plan: not find_spec("deepspeed")
        ),
        f"{_OPTION} splits only a causal model's rows of text. Leave it out.": lambda _, plan: (
            plan.is_seq2seq or plan.student.image_inputs
        ),
        f"{_OPTION} lays the rows end to end itself. Leave out `packing` and `padding_free: false`.": lambda _, plan: (
            plan.args.padding_free is False or getattr(plan.args, "packing", False)
        ),
        f"{_OPTION} could cut a word that `align_tokenizers` compares as a whole. Leave one of them out.": (
            lambda _, plan: any(entry.align_tokenizers for entry in plan.entries)
        ),
        f"With {_OPTION} a term of your own would see only a slice of each row. Leave one of them out.": (
            lambda _, plan: plan.args.terms
        ),
        f"With {_OPTION}, `hidden_weight` takes a single teacher.": lambda _, plan: (
            plan.args.hidden_weight and len(plan.entries) > 1
        ),
        f"With {_OPTION}, rewards and `sampled_token` need `num_iterations: 1`.": lambda _, plan: (
            (plan.rewards or plan.samples_tokens) and plan.options.num_iterations > 1
        ),
    }

    def check(self, plan: Plan) -> None:
        super().check(plan)
        ranks = plan.args.sequence_parallel_size
        for role, info, kwargs in [("student", plan.student, plan.student_kwargs), *teachers_in_the_job(plan)]:
            if obstacle := next(_obstacles(info, kwargs, ranks), None):
                raise ValueError(f"{_OPTION} cannot split the rows of the {role} {info.name}: {obstacle}.")


def _obstacles(info: ModelInfo, kwargs: dict[str, Any], ranks: int) -> Iterator[str]:
    if is_hybrid(info.config):
        yield "its convolutions or recurrences carry a state along each row. Leave the option out"
    if longrope_threshold(info.config):
        yield "its longrope positions depend on a whole row's length. Leave the option out"
    if (name := kwargs.get("attn_implementation")) and name not in NAMES:
        yield f"it is loaded with `{name}`. Leave out `attn_implementation`, and torch's own flash kernel is used"
    heads, key_heads = _heads(info.config)
    if not _suits(ranks, heads, key_heads):
        sizes = [size for size in range(2, heads + 1) if _suits(size, heads, key_heads)]
        yield f"{ranks} ranks cannot share its {heads} heads with {key_heads} for keys. Sizes that can: {sizes}"
    if obstacle := obstacle_to_splitting(info.config):
        yield f"{obstacle}. Leave the option out"


def _heads(config: PreTrainedConfig) -> tuple[int, int]:
    text = config.get_text_config(decoder=True)
    return text.num_attention_heads, getattr(text, "num_key_value_heads", None) or text.num_attention_heads


def _suits(ranks: int, heads: int, key_heads: int) -> bool:
    return heads % ranks == 0 and (key_heads % ranks == 0 or ranks % key_heads == 0)
