"""One attention call a layer for all the rows that lie end to end, with torch's variable-length kernel for CUDA."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...core._compat import causal_varlen_attention
from ...core.distributed import any_rank
from ...types import to_device
from ..replica import inference
from ..tying import without_peft
from .first_use import described, mismatch, passed_on_all_ranks
from .row_attention import RowByRow, attention_inputs

KERNEL_DTYPES = (torch.float16, torch.bfloat16)
# To share an opening costs each layer two operators, and four more in the backward pass. A short one does not repay it.
LEAST_SHARED = 64
_CHOICE = "gkd_plus_one_attention_call"


def has_kernel(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.backends.cuda.is_flash_attention_available():
        return False
    return torch.backends.cuda.flash_sdp_enabled() and torch.cuda.get_device_capability(device)[0] >= 8


class AllRowsAtOnce(RowByRow):
    """A shared opening is a sequence of its own for the queries. Each row's keys get a copy of it in front.

    Where a sequence has fewer queries than keys, the kernel lines its last query up with its last key.
    """

    def __init__(self, shared: int, rest: list[int], device: torch.device) -> None:
        super().__init__(shared, rest)
        opening = [shared] if shared else []
        queries, keys = opening + rest, opening + [shared + length for length in rest]
        self.most_queries, self.most_keys = max(queries), max(keys)
        self.query_starts = to_device([0, *accumulate(queries)], device, torch.int32)
        self.key_starts = to_device([0, *accumulate(keys)], device, torch.int32)
        self.key_places = None
        if shared:
            places = list(range(shared))
            for start, end in pairwise(accumulate(rest, initial=shared)):
                places += [*range(shared), *range(start, end)]
            self.key_places = to_device(places, device, torch.long)

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if not self.suits_kernel(value, options):
            return super().attend(module, query, key, value, **options)
        # The kernel has no rule for autocast, under which the rotary embeddings leave queries and keys in fp32.
        query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
        if self.key_places is not None:
            key, value = key.index_select(0, self.key_places), value.index_select(0, self.key_places)
        bounds = self.query_starts, self.key_starts, self.most_queries, self.most_keys
        return causal_varlen_attention(query, key, value, *bounds, scale=options.get("scaling")).unsqueeze(0)

    def suits_kernel(self, value: Tensor, options: dict[str, Any]) -> bool:
        width, on_one_device = value.shape[-1], value.device == self.query_starts.device
        fits = value.dtype in KERNEL_DTYPES and width % 8 == 0 and width <= 256
        return fits and on_one_device and not options.get("dropout")


class _Trial(AllRowsAtOnce):
    """Notes a fault and goes on, since the other ranks may be waiting for this one in the next layer."""

    used_kernel = False
    fault: str | None = None

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if self.fault is None and self.suits_kernel(value, options):
            try:
                if not self.used_kernel:
                    self.used_kernel = True
                    self.fault = self._compare_gradients(module, [query, key, value], options)
                return super().attend(module, query, key, value, **options)
            except Exception as error:
                self.fault = described(error)
        return RowByRow.attend(self, module, query, key, value, **options)

    @torch.enable_grad()
    def _compare_gradients(self, module: nn.Module, like: list[Tensor], options: dict[str, Any]) -> str | None:
        generator = torch.Generator().manual_seed(0)
        inputs = [torch.randn(each.shape, generator=generator).to(each).requires_grad_() for each in like]
        gradients = []
        for attend in (AllRowsAtOnce.attend, RowByRow.attend):
            parts = torch.autograd.grad(attend(self, module, *inputs, **options).float().square().sum(), inputs)
            gradients.append(torch.cat([part.flatten().float() for part in parts]))
        return mismatch("gradients", gradients[0], gradients[1])


@dataclass
class _Choice:
    """It lies on the model, and a copy that samples shares it."""

    role: str
    device: torch.device
    one_call: bool | None = None  # Decided at the first use: a ZeRO-3 model cannot run until the engine has wrapped it.


def try_one_call(model: PreTrainedModel, role: str, device: torch.device) -> None:
    """For a model with row attention. All ranks must call this."""
    if not any_rank(not has_kernel(device)):
        vars(without_peft(model))[_CHOICE] = _Choice(role, device)


def attends_in_one_call(model: PreTrainedModel) -> bool:
    """All ranks must make the first call together, which compares the model's logits both ways."""
    choice: _Choice | None = vars(without_peft(model)).get(_CHOICE)
    if choice is None:
        return False
    if choice.one_call is None:
        trial = _Trial(5, [7, 1, 3], choice.device)
        fast, plain = (_logits(model, each, choice.device) for each in (trial, RowByRow(trial.shared, trial.rest)))
        fault, otherwise = trial.fault or mismatch("logits", fast, plain), f"the {choice.role} attends row by row"
        choice.one_call = passed_on_all_ranks(fault, otherwise) and not any_rank(not trial.used_kernel)
    return choice.one_call


def _logits(model: PreTrainedModel, rows: RowByRow, device: torch.device) -> Tensor:
    positions = [*range(rows.shared), *(rows.shared + i for length in rows.rest for i in range(length))]
    ids = torch.arange(3, 3 + len(positions), device=device)[None]
    with inference(model):
        inputs = {"input_ids": ids, "position_ids": torch.tensor([positions], device=device)}
        return model(**inputs, **attention_inputs(rows), use_cache=False)["logits"]


def rows_attention(shared: int, lengths: list[int], one_call: bool, device: torch.device) -> RowByRow:
    """For rows of these `lengths` that have their first `shared` tokens in common. It may share none of those."""
    if one_call and shared < LEAST_SHARED:
        shared = 0
    rest = [length - shared for length in lengths]
    return AllRowsAtOnce(shared, rest, device) if one_call else RowByRow(shared, rest)
