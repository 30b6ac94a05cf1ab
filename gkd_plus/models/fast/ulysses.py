"""Attention for a sequence of which each rank of a group holds one slice, through DeepSpeed's Ulysses.

Ulysses trades the slices for heads: a rank then has the whole sequence for its share of the heads, and attends as one
process would. Its own `register_with_transformers` would replace SDPA for every model, and drop masks and windows.
"""

from copy import copy
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .row_attention import RowByRow, RowMask


@dataclass
class Ulysses:
    """One model's. It has an instance of DeepSpeed's class for each shape of attention in that model."""

    group: dist.ProcessGroup
    _instances: dict[tuple[int, ...], nn.Module] = field(default_factory=dict)

    def __post_init__(self) -> None:
        from deepspeed import comm

        comm.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)  # It needs no engine.

    def instance(self, heads: int, key_heads: int, width: int) -> nn.Module:
        from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

        if (shape := (heads, key_heads, width)) not in self._instances:
            sizes = {"batch_size": 1, "attn_head_count": heads, "kv_head_count": key_heads, "attn_head_size": width}
            self._instances[shape] = UlyssesSPAttentionHF(
                _attend_whole, **sizes, num_hidden_layers=1, process_group=self.group, seq_length_is_variable=True
            )
        return self._instances[shape]


class SliceOfRows(RowByRow):
    """This rank's slice of the `whole` sequence, whose length the ranks must divide."""

    def __init__(self, whole: RowByRow, ulysses: Ulysses) -> None:
        super().__init__(whole.shared, whole.rest)
        self.whole, self.ulysses = whole, ulysses
        self.length = (whole.shared + sum(whole.rest)) // ulysses.group.size()
        self.start = self.length * ulysses.group.rank()

    def tokens(self, rows: list[list[int]], first_position: int) -> list[list[int]]:
        return [each[self.start : self.start + self.length] for each in super().tokens(rows, first_position)]

    def attend(self, module: nn.Module, states: list[Tensor], mask: RowMask, **options: Any) -> Tensor:
        query, key, value = (each.to(states[2].dtype) for each in states)
        heads, width, group = query.shape[1], value.shape[3], self.ulysses.group
        value = nn.functional.pad(value, (0, key.shape[3] - width))  # Latent attention has narrower values.
        module = copy(module)  # Ulysses writes its own share's number of heads into it.
        if options.get("s_aux") is not None:
            options["s_aux"] = vars(module)["sinks"] = options["s_aux"].chunk(group.size())[group.rank()]
        unused = torch.zeros(1, 1, dtype=torch.long, device=query.device)  # The mask knows the rows already.
        attention = self.ulysses.instance(heads, key.shape[1], key.shape[3])
        output, _ = attention(module, query, key, value, mask, position_ids=unused, whole=self.whole, **options)
        return output.unflatten(2, (heads, -1))[..., :width].contiguous()


def _attend_whole(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: RowMask, whole: RowByRow, **options: Any
) -> tuple[Tensor, None]:
    del options["position_ids"]
    return whole.attend(module, [query, key, value], mask, **options), None
