"""Makes a CPU take CUDA's choices, with stand-ins for the attention kernel and for CUDA graphs.

The stand-ins lie below torch's Python, and refuse what CUDA refuses.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gkd_plus.losses import rows, single_pass
from gkd_plus.models.fast import varlen

READS = {"_local_scalar_dense", "nonzero", "equal", "is_nonzero", "_unique2", "masked_select", "lift_fresh"}


def _sequences(query, key, value, query_starts, key_starts, most_queries, most_keys, scale, window):
    """Each one's two slices, its scores as `[heads, queries, keys]`, and its states, head by head."""
    assert query.dtype == key.dtype == value.dtype and query.dtype in varlen.KERNEL_DTYPES
    assert query.dim() == 3 and query.shape[2] % 8 == 0 and all(x.stride(2) == 1 for x in (query, key, value))
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    for (a, b), (c, d) in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        assert 0 < b - a <= most_queries and d - c <= most_keys
        q, k, v = (x.transpose(0, 1).double() for x in (query[a:b], key[c:d], value[c:d]))
        k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        later = torch.ones(b - a, d - c, dtype=torch.bool).triu((d - c) - (b - a) + 1)
        if window is not None and window >= 0:
            later |= torch.ones_like(later).tril((d - c) - (b - a) - window - 1)
        yield slice(a, b), slice(c, d), (q @ k.mT * scale).masked_fill(later, -torch.inf), q, k, v


def _forward(
    query,
    key,
    value,
    q_starts,
    k_starts,
    most_q,
    most_k,
    dropout,
    causal,
    debug,
    *,
    scale=None,
    window_size_left=None,
    window_size_right=None,
    **_,
):
    assert (causal or window_size_right == 0) and not dropout
    log_sums = torch.zeros(query.shape[1], len(query))
    output, scale = torch.empty_like(query), scale or query.shape[2] ** -0.5
    for own, _, scores, _, _, v in _sequences(
        query, key, value, q_starts, k_starts, most_q, most_k, scale, window_size_left
    ):
        output[own], log_sums[:, own] = (scores.softmax(-1) @ v).transpose(0, 1), scores.logsumexp(-1)
    return output, log_sums, *(torch.empty(0) for _ in range(3))


def _backward(
    outer, query, key, value, out, lse, q_starts, k_starts, most_q, most_k, *_, scale=None, window_size_left=None, **__
):
    grads, scale = [torch.empty_like(x) for x in (query, key, value)], scale or query.shape[2] ** -0.5
    for own, its, scores, q, k, v in _sequences(
        query, key, value, q_starts, k_starts, most_q, most_k, scale, window_size_left
    ):
        from_above, weights = outer[own].transpose(0, 1).double(), scores.softmax(-1)
        by_weight = from_above @ v.mT
        by_score = weights * (by_weight - (by_weight * weights).sum(-1, keepdim=True)) * scale
        grads[0][own] = (by_score @ k).transpose(0, 1)
        for grad, by_head in zip(grads[1:], (by_score.mT @ q, weights.mT @ from_above), strict=True):
            grad[its] = by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(grads)


_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_flash_attention_forward", _forward, "CPU")
_LIBRARY.impl("_flash_attention_backward", _backward, "CPU")


class Graph(TorchDispatchMode):
    """As a CUDA graph, it replays the recorded operators on the recorded tensors, and no Python."""

    made = replays = 0

    def __init__(self):
        super().__init__()
        self.tape, self.undo, self.generators = [], [], []
        Graph.made += 1

    def register_generator_state(self, generator):
        self.generators.append(generator)

    def pool(self):
        return None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_scalar = func.overloadpacket.__name__ == "lift_fresh" and args[0].dim() == 0
        if func.overloadpacket.__name__ in READS and not is_scalar:
            raise RuntimeError(f"{func} is not permitted when a stream is capturing")
        if kwargs.get("generator") is not None:
            assert kwargs["generator"]._cdata in [each._cdata for each in self.generators], "It is not registered."
        if func._schema.is_mutable:
            self.undo.append((args[0], args[0].clone()))
        result = func(*args, **kwargs)
        if not func.is_view:
            self.tape.append((func, args, kwargs, result))
        return result

    @contextmanager
    def recording(self, pool, stream, capture_error_mode):
        """Nothing runs while CUDA records, so all that was changed is put back."""
        states = [generator.get_state() for generator in self.generators]
        with self:
            yield
        for tensor, before in reversed(self.undo):
            tensor.copy_(before)
        for generator, state in zip(self.generators, states, strict=True):
            generator.set_state(state)

    def replay(self):
        Graph.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, recorded in self.tape:
                result = func(*args, **kwargs)
                for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.copy_(new)


class _Torch:
    """torch, as the module that records graphs sees it."""

    cuda = SimpleNamespace(CUDAGraph=Graph, graph=Graph.recording, stream=lambda _: nullcontext())
    cuda.Stream = cuda.current_stream = cuda.get_sync_debug_mode = cuda.set_sync_debug_mode = Mock()

    def __getattr__(self, name):
        return getattr(torch, name)


@contextmanager
def cuda_path(any_dtype=True):
    """With `any_dtype` the kernel also takes fp32 and fp64, so that results can be compared closely."""
    Graph.made = Graph.replays = 0
    changes = {
        "gkd_plus.models.fast.varlen.has_kernel": lambda device: True,
        "gkd_plus.models.fast.end_to_end.has_kernel": lambda device: True,
        "gkd_plus.models.fast.varlen.KERNEL_DTYPES": varlen.KERNEL_DTYPES + (torch.float32, torch.float64) * any_dtype,
        "gkd_plus.generation.graphs.torch": _Torch(),
        "gkd_plus.generation.graphs.has_graphs": lambda device: True,
        "gkd_plus.generation.fixed_decoder.has_graphs": lambda device: True,
        "gkd_plus.losses.single_pass._CPU_BLOCK_BYTES": single_pass.GPU_BLOCK_BYTES,
        "gkd_plus.losses.rows._CPU_ELEMENTS": rows._GPU_ELEMENTS,
        "gkd_plus.core._onednn._HAS_ONEDNN": False,
    }
    with ExitStack() as stack:
        for name, value in changes.items():
            stack.enter_context(patch(name, value))
        yield
