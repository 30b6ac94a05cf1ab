"""The distance between the two models' layer outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..losses.features import LayerMap, hidden_distance, layer_pairs
from ..models.projections import attach_projections, project
from ..models.shrink import depths, recorded_layers
from ..types import Packed, Row, Scores, Stats, count_targets, layer_name


@dataclass
class HiddenTerm:
    """The mean distance over the paired layers of one stack: over the targets, or an encoder's source tokens."""

    student: nn.Module  # It holds the projections between the two widths.
    stack: str
    pairs: list[tuple[int, int]]
    weight: float
    kind: str = "mse"
    normalize: bool = False

    @property
    def reads(self) -> frozenset[str]:
        return frozenset(layer_name(self.stack, ours) for ours, _ in self.pairs if self.weight)

    @property
    def needs(self) -> frozenset[str]:
        return frozenset(layer_name(self.stack, theirs) for _, theirs in self.pairs if self.weight)

    def count(self, rows: Sequence[Row]) -> int:
        if self.stack == "encoder_layers":
            return sum(len(row.input_ids) for row in rows if row.supervised)
        return count_targets(rows)

    def __call__(self, student: Scores, teacher: Scores, packed: Packed, count: float) -> tuple[Tensor, Stats]:
        if not self.weight:  # A callback has turned it off.
            return torch.zeros((), device=packed.labels.device), {}
        distances = []
        for index, (ours, theirs) in enumerate(self.pairs):
            states = project(self.student, f"{self.stack}_{index}", student.values[layer_name(self.stack, ours)])
            target = teacher.values[layer_name(self.stack, theirs)]
            distances.append(hidden_distance(states, target, self.kind, self.normalize).sum())
        total = torch.stack(distances).mean()
        name = "encoder_hidden_loss" if self.stack == "encoder_layers" else "hidden_loss"
        return self.weight * total / count, {name: (total, self.count(packed.rows))}


def hidden_terms(
    student: PreTrainedModel,
    teacher: PreTrainedConfig,
    maps: Mapping[str, LayerMap],
    weight: float,
    kind: str,
    normalize: bool,
) -> list[HiddenTerm]:
    """One for each stack. Where the widths differ, this gives the student its projections."""
    terms = []
    for stack, depth in depths(student.config).items():
        pairs = layer_pairs(depth, depths(teacher)[stack], maps.get(stack) or recorded_layers(student.config, stack))
        terms.append(HiddenTerm(student, stack, pairs, weight, kind, normalize))
    widths = student.config.get_text_config().hidden_size, teacher.get_text_config().hidden_size
    attach_projections(student, {f"{term.stack}_{i}": widths for term in terms for i in range(len(term.pairs))})
    return terms
