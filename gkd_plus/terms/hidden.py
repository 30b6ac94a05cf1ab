"""The distance between the two models' layer outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..config.plan import Plan
from ..config.specs import Loaded, TermSpec
from ..losses.features import hidden_distance, layer_pairs
from ..models.projections import attach_projections, project
from ..models.shrink import depths, recorded_layers
from ..teachers.spec import Route
from ..types import STATES, Packed, Row, Scores, Stats, layer_name, to_device


@dataclass
class HiddenTerm:
    """The mean distance over the paired layers of one stack: over the targets, or an encoder's source tokens.

    Each of several teachers has a term of its own. It covers the rows that the teacher `takes`, with that `share`.
    """

    student: nn.Module  # It holds the projections between the two widths.
    stack: str
    pairs: list[tuple[int, int]]
    weight: float
    kind: str = "mse"
    normalize: bool = False
    address: str = ""
    takes: Callable[[Row], bool] = lambda row: True
    share: float = 1.0

    @property
    def reads(self) -> frozenset[str]:
        return frozenset(layer_name(self.stack, ours) for ours, _ in self.pairs if self.weight)

    @property
    def needs(self) -> frozenset[str]:
        return frozenset(layer_name(self.stack, theirs) + self.address for _, theirs in self.pairs if self.weight)

    def attach_projections(self, widths: tuple[int, int]) -> None:
        """Gives the student what it needs to reach the teacher's width, if that differs."""
        attach_projections(self.student, {self._projection(index): widths for index in range(len(self.pairs))})

    def _projection(self, index: int) -> str:
        return f"{self.stack}_{index}{self.address.replace('.', '_')}"

    def count(self, rows: Sequence[Row]) -> int:
        if self.stack == "encoder_layers":
            return sum(len(row.input_ids) for row in rows if row.supervised)
        return sum(len(row.supervised) for row in rows)

    def __call__(self, student: Scores, teacher: Scores, packed: Packed, count: float) -> tuple[Tensor, Stats]:
        if not self.weight:  # A callback has turned it off.
            return torch.zeros((), device=packed.labels.device), {}
        is_taken = (taken for row in packed.rows for taken in [self.takes(row)] * self.count([row]))
        places, distances = [place for place, taken in enumerate(is_taken) if taken], []
        for index, (ours, theirs) in enumerate(self.pairs):
            states = student.values[layer_name(self.stack, ours)]
            if len(places) < len(states):
                states = states[to_device(places, states.device, torch.long)]
            states = project(self.student, self._projection(index), states)
            target = teacher.values[layer_name(self.stack, theirs) + self.address]
            distances.append(hidden_distance(states, target, self.kind, self.normalize).sum())
        total = self.share * torch.stack(distances).mean()
        name = "encoder_hidden_loss" if self.stack == "encoder_layers" else "hidden_loss"
        return self.weight * total / count, {name: (total, self.share * len(places))}


@dataclass(frozen=True, eq=False)
class HiddenSpec(TermSpec):
    """One for each stack of each teacher."""

    route: Route
    stack: str
    pairs: list[tuple[int, int]]
    widths: tuple[int, int]

    @classmethod
    def read(cls, plan: Plan) -> Iterator[Self]:
        args, ours = plan.args, plan.student.config
        maps = {"layers": args.hidden_layer_map, "encoder_layers": getattr(args, "encoder_hidden_layer_map", None)}
        for route in plan.teacher.routes() if args.hidden_weight else ():
            if (info := route.reader.source.info) is None:
                raise ValueError("`hidden_weight` applies to a model, not to a `Teacher` of your own. Leave it out.")
            widths = ours.get_text_config().hidden_size, info.config.get_text_config().hidden_size
            for stack, depth in depths(ours).items():
                layer_map: Any = maps[stack] or recorded_layers(ours, stack)  # The config has parsed any text.
                yield cls(route, stack, layer_pairs(depth, depths(info.config)[stack], layer_map), widths)

    @property
    def needs(self) -> Mapping[str, str]:
        return {STATES: "`hidden_weight`"}

    def build(self, plan: Plan, loaded: Loaded) -> HiddenTerm:
        args, route = plan.args, self.route
        options = args.hidden_weight, args.hidden_loss, args.hidden_normalize
        term = HiddenTerm(loaded.student, self.stack, self.pairs, *options, route.address, route.takes, route.weight)
        term.attach_projections(self.widths)
        return term
