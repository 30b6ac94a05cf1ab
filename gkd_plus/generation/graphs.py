"""Records a function's work as a CUDA graph, which is then replayed with one launch."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for all recordings, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


class Graphs:
    """They share one pool of memory, so what one of them leaves there is valid only until another has run."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator(device)  # A graph draws only from one that it knows. It may be reseeded.
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        """`work` must change only tensors, in place, and always be the same for one `key`."""
        if key in self._graphs:
            self._graphs[key].replay()
        elif has_graphs(self.device):
            self._graphs[key] = self._run_and_record(work)
        else:
            work()

    def forget(self) -> None:
        self._graphs.clear()

    def _run_and_record(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """The first call loads the kernels, which a recording cannot do. The second is only recorded."""
        graph, stream = torch.cuda.CUDAGraph(), _stream(self.device)
        graph.register_generator_state(self.generator)
        pool = next((each.pool() for each in self._graphs.values()), None)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()
            torch.clear_autocast_cache()  # The graph must make its own casts, from the weights as they will be.
            try:
                # NCCL and data loaders have threads, whose calls would otherwise end the recording.
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    work()
            finally:
                torch.clear_autocast_cache()
        torch.cuda.current_stream().wait_stream(stream)
        return graph


@contextmanager
def no_waiting(device: torch.device) -> Iterator[None]:
    """Raises where the host would wait for the device. In a recording, that leaves CUDA hard to recover."""
    if not has_graphs(device):
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch says that it may miss some.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
