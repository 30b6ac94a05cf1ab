"""Matches the student's layers to the teacher's, for the hidden-state loss."""

from typing import Any

import torch
from torch import Tensor

from ..losses.features import hidden_distance, layer_pairs
from .projections import attach_projections, project
from .shrink import depths, recorded_layers

States = dict[str, list[Tensor]]


class HiddenMatch:
    """The mean distance over the paired layers of each stack: `layers`, and any `encoder_layers`."""

    def __init__(self, student: Any, teacher_config: Any, maps: dict[str, Any], kind: str, normalize: bool) -> None:
        self.student, self.kind, self.normalize = student, kind, normalize
        theirs = depths(teacher_config)
        self.pairs = {
            stack: layer_pairs(depth, theirs[stack], maps.get(stack) or recorded_layers(student.config, stack))
            for stack, depth in depths(student.config).items()
        }
        widths = student.config.get_text_config().hidden_size, teacher_config.get_text_config().hidden_size
        names = [f"{stack}_{i}" for stack, pairs in self.pairs.items() for i in range(len(pairs))]
        attach_projections(student, dict.fromkeys(names, widths))

    def select(self, outputs: Any, masks: dict[str, Tensor], side: int) -> States:
        """The paired layers' states of the masked tokens. `side` is 0 for the student and 1 for the teacher."""
        stacks = {
            "layers": outputs.get("decoder_hidden_states") or outputs.get("hidden_states"),
            "encoder_layers": outputs.get("encoder_hidden_states"),
        }
        # Entry 0 of each stack is the embeddings.
        return {s: [stacks[s][pair[side] + 1][masks[s]] for pair in pairs] for s, pairs in self.pairs.items()}

    def sums(self, student: States, teacher: States) -> dict[str, Tensor]:
        """For each stack, the distance summed over tokens."""
        sums = {}
        for stack in self.pairs:
            distances = []
            for i, (ours, theirs) in enumerate(zip(student[stack], teacher[stack], strict=True)):
                ours = project(self.student, f"{stack}_{i}", ours)
                distances.append(hidden_distance(ours, theirs, self.kind, self.normalize).sum())
            sums[stack] = torch.stack(distances).mean()
        return sums
