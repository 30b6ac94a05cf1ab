"""One attention call a layer for all the rows that lie end to end, with torch's variable-length kernel for CUDA."""

from copy import copy
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import AuxRequest

from ...core._compat import varlen_attention
from ...types import to_device
from .first_use import described, mismatch
from .row_attention import RowByRow, RowMask

KERNEL_DTYPES = (torch.float16, torch.bfloat16)
# To share an opening costs each layer two operators, and four more in the backward pass. A short one does not repay it.
LEAST_SHARED = 64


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
            places = [*range(shared), *(place for row in self.places() for place in row)]
            self.key_places = to_device(places, device, torch.long)

    def attend(self, module: nn.Module, states: list[Tensor], mask: RowMask, **options: Any) -> Tensor:
        if not self.suits_kernel(states, mask, options):
            return super().attend(module, states, mask, **options)
        # The kernel has no rule for autocast, under which the rotary embeddings leave queries and keys in fp32.
        query, key, value = (each.squeeze(0).transpose(0, 1).to(states[2].dtype) for each in states)
        if self.key_places is not None:
            key, value = key.index_select(0, self.key_places), value.index_select(0, self.key_places)
        if lacking := key.shape[-1] - value.shape[-1]:  # Latent attention has narrower values.
            value = nn.functional.pad(value, (0, lacking))
        bounds = self.query_starts, self.key_starts, self.most_queries, self.most_keys
        settings = {"scale": options.get("scaling"), "window_size": ((mask.window or 0) - 1, 0)}
        if (sinks := options.get("s_aux")) is None:
            output = varlen_attention(query, key, value, *bounds, **settings)
        else:  # A sink is one more term in the softmax's sum.
            output, log_sums = varlen_attention(query, key, value, *bounds, return_aux=AuxRequest(True), **settings)
            output = output * (log_sums - sinks[:, None]).sigmoid().T[..., None].to(output.dtype)
        return (output[..., :-lacking] if lacking else output).unsqueeze(0)

    def suits_kernel(self, states: list[Tensor], mask: RowMask, options: dict[str, Any]) -> bool:
        _, key, value = states
        fits = value.dtype in KERNEL_DTYPES and key.shape[-1] % 8 == 0 and value.shape[-1] <= key.shape[-1] <= 256
        # No gradient passes through the kernel's sums, which sinks need. Any other eager attention was asked for.
        has_sinks = options.get("s_aux") is not None
        is_known = not torch.is_grad_enabled() if has_sinks else mask.base == "sdpa"
        is_plain = not options.get("dropout") and not options.get("softcap")
        return fits and is_known and is_plain and value.device == self.query_starts.device


class Trial(AllRowsAtOnce):
    """Notes a fault and goes on, since the other ranks may be waiting for this one in the next layer."""

    used_kernel = False
    fault: str | None = None

    def attend(self, module: nn.Module, states: list[Tensor], mask: RowMask, **options: Any) -> Tensor:
        if self.fault is None and self.suits_kernel(states, mask, options):
            try:
                if not self.used_kernel:
                    self.used_kernel = True
                    self.fault = self._compare_gradients(module, states, mask, options)
                return super().attend(module, states, mask, **options)
            except Exception as error:
                self.fault = described(error)
        return RowByRow.attend(self, module, states, mask, **options)

    @torch.enable_grad()
    def _compare_gradients(
        self, module: nn.Module, like: list[Tensor], mask: RowMask, options: dict[str, Any]
    ) -> str | None:
        generator, mask = torch.Generator().manual_seed(0), copy(mask)
        mask.window = mask.window and 3  # The model's own is longer than these rows.
        inputs = [torch.randn(each.shape, generator=generator).to(like[2]).requires_grad_() for each in like]
        gradients = []
        for attend in (AllRowsAtOnce.attend, RowByRow.attend):
            parts = torch.autograd.grad(attend(self, module, inputs, mask, **options).float().square().sum(), inputs)
            gradients.append(torch.cat([part.flatten().float() for part in parts]))
        return mismatch("gradients", gradients[0], gradients[1])
