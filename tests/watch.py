"""Watches what a step does to its tensors."""

import inspect
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gkd_plus

PACKAGE = str(Path(gkd_plus.__file__).parent)
_READS = "item tolist numpy cpu nonzero masked_select unique equal __bool__ __float__ __int__ __index__".split()
_COLLECTIVES = "all_reduce all_gather all_gather_object all_gather_into_tensor broadcast barrier".split()


def _called_by_us():
    """Whether the nearest caller, leaving out this file and accelerate's helpers, is in the package."""
    frame = inspect.currentframe()
    while frame.f_code.co_filename == __file__ or frame.f_code.co_filename.endswith("accelerate/utils/operations.py"):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(PACKAGE)


class ReadsAndCollectives(TorchFunctionMode):
    """Lists the package's own calls that would wait for a GPU or for the other ranks."""

    def __init__(self):
        super().__init__()
        self.calls, self.patches = [], ExitStack()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        masked = name == "__getitem__" and any(getattr(x, "dtype", None) == torch.bool for x in tree_leaves(args[1]))
        if (name in _READS or masked) and _called_by_us():
            self.calls.append(name)
        return func(*args, **kwargs or {})

    def _listed(self, name):
        real = getattr(torch.distributed, name)

        def collective(*args, **kwargs):
            if _called_by_us():
                self.calls.append(name)
            return real(*args, **kwargs)

        return collective

    def __enter__(self):
        for name in _COLLECTIVES:
            self.patches.enter_context(patch.object(torch.distributed, name, self._listed(name)))
        return super().__enter__()

    def __exit__(self, *failure):
        self.patches.close()
        return super().__exit__(*failure)

    def take(self):
        calls, self.calls = self.calls, []
        return calls


class Logits(TorchDispatchMode):
    """The most tokens in any new tensor with a dimension of the vocabulary's size, backward passes included."""

    def __init__(self, vocab):
        super().__init__()
        self.vocab, self.most_tokens = vocab, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and self.vocab in tensor.shape:
                self.most_tokens = max(self.most_tokens, tensor.numel() // self.vocab)
        return result


class Operators(TorchDispatchMode):
    """Lists the operators that would launch a kernel, each with the shapes and addresses of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
            self.calls.append((func.overloadpacket.__name__, [(each.shape, each.data_ptr()) for each in tensors]))
        return func(*args, **kwargs or {})

    def names(self):
        return [name for name, _ in self.calls]
