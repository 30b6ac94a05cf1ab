"""Which fast paths a model gets. Before its weights are loaded, a tiny twin stands in for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from ..config.plan import Plan
from ..generation.decoding import can_decode
from ..generation.fixed_decoder import FixedShapeDecoder, obstacle_to_fixed_shapes
from ..generation.probe import fault_in, plain_loop
from ..generation.settings import Sampling
from ..models.fast.end_to_end import EndToEnd, Verdict
from ..models.fast.row_attention import NAMES
from ..models.layers import is_hybrid
from ..models.loading.compatibility import ModelInfo
from ..models.longrope import is_past_longrope
from ..models.replica import inference
from ..models.twin import tiny_twin
from ..teachers.local_spec import Local

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Paths:
    rows: Verdict
    obstacle_to_fixed_shapes: str | None

    def lines(self) -> list[str]:
        rows = "end to end, but side by side in attention" if self.rows.pads_attention else "end to end"
        why = self.obstacle_to_fixed_shapes
        decoding = f"no ({why})" if why else "yes, on CUDA with whole weights"
        rows = f"padded ({self.rows.obstacle})" if self.rows.obstacle else rows
        return [f"Rows: {rows}", f"Fixed-shape decoding: {decoding}"]


def paths_of(model: PreTrainedModel) -> Paths:
    """For a causal model on the CPU. It involves no other rank."""
    rows, obstacle = _rows(model), obstacle_to_fixed_shapes(model)
    if obstacle is None and can_decode(model):
        sampling = Sampling(GenerationConfig(), _CPU)
        with inference(model):
            obstacle = fault_in(plain_loop, model, _CPU) or FixedShapeDecoder("twin", _CPU).fault(model, sampling)
    return Paths(rows, obstacle)


def _rows(model: PreTrainedModel) -> Verdict:
    return EndToEnd(model, "twin", _CPU, of_all_ranks=list).verdict


def obstacle_to_splitting(config: PreTrainedConfig) -> str | None:
    """Without a twin nothing is known yet, and the model's own probe decides."""
    twin = tiny_twin(config)
    return twin and _rows(twin).obstacle_to_splitting


def teachers_in_the_job(plan: Plan) -> Iterator[tuple[str, ModelInfo, dict[str, Any]]]:
    return (("teacher", each.info, each.kwargs) for each in plan.sources if isinstance(each, Local) and each.info)


def paths_in(plan: Plan) -> Iterator[str]:
    """The lines that `inspect` prints."""
    for role, info, kwargs in [("student", plan.student, plan.student_kwargs), *teachers_in_the_job(plan)]:
        yield f"Fast paths of the {role} {info.name}, by a probe of a tiny model with its layers:"
        if info.config.is_encoder_decoder:
            yield "  None, since it is an encoder-decoder."
        elif (twin := tiny_twin(info.config)) is None:
            yield "  No such model could be made. The run probes the real one, and says if it falls back."
        else:
            rows, decoding = paths_of(twin).lines()
            yield f"  {_rows_by_option(plan, info, kwargs) or rows}"
            yield f"  {'Fixed-shape decoding: turned off' if plan.options.fixed_shape_decoding is False else decoding}"


def _rows_by_option(plan: Plan, info: ModelInfo, kwargs: dict[str, Any]) -> str | None:
    if plan.args.padding_free is False or info.image_inputs:
        return f"Rows: padded ({'they have images' if info.image_inputs else '`padding_free` is false'})"
    if is_past_longrope(info.config, plan.args.max_length):
        return "Rows: padded (`max_length` is past the point at which its longrope positions change)"
    if (name := kwargs.get("attn_implementation")) and name not in NAMES:
        is_flat = "flash" in name and not is_hybrid(info.config)
        return f"Rows: {'end to end' if is_flat else 'padded'} (it is loaded with `{name}`)"
    return None
