"""Where a step's time goes on this rank. A GPU is timed with events, so that nothing waits for it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

Moment = float | torch.cuda.Event
_PARTS = ("generate", "teacher", "student")


class Stopwatch:
    def __init__(self, device: torch.device | None = None) -> None:
        self._on_cuda = device is not None and device.type == "cuda"
        self._running: tuple[str, Moment] | None = None
        self._spans: list[tuple[str, Moment, Moment]] = []
        self._seconds, self._steps = dict.fromkeys(_PARTS, 0.0), 0

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """The time of a block inside another counts only for the inner one."""
        outer = None if self._running is None else self._running[0]
        self._switch(part)
        try:
            yield
        finally:
            self._switch(outer)

    def close_step(self) -> None:
        """Call this after the step's read from the device, by when its events have passed."""
        for part, start, end in self._spans:
            self._seconds[part] += _between(start, end)
        self._spans, self._steps = [], self._steps + 1

    def flush(self) -> dict[str, float]:
        """Each part's seconds a step since the last flush."""
        means = {f"time/{part}": seconds / self._steps for part, seconds in self._seconds.items() if self._steps}
        self._seconds, self._steps = dict.fromkeys(_PARTS, 0.0), 0
        return means

    def _switch(self, part: str | None) -> None:
        now: Moment = time.perf_counter()
        if self._on_cuda:
            now = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        if self._running is not None:
            self._spans.append((*self._running, now))
        self._running = None if part is None else (part, now)


def _between(start: Moment, end: Moment) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return end - start
    assert not isinstance(start, float) and not isinstance(end, float)
    end.synchronize()
    return start.elapsed_time(end) / 1000
