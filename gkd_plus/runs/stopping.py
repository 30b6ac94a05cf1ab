"""A run that is stopped, by a signal or by an error that all ranks know of, first saves its last finished step."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from types import FrameType
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher
from torch import Tensor
from transformers.trainer_utils import TrainOutput

from ..core._compat import deepspeed_update_held_back, shadowed
from ..core.distributed import is_on_all_ranks, note, summed, together
from ..core.own_code import Stopped
from ..core.tally import Tally
from .checkpoints import SafeCheckpoints
from .step_start import StepStart

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_ECHO_SECONDS = 1.0  # A launcher passes on a Ctrl-C that the terminal has also sent.


class StopSignals:
    """Holds a signal back until the ranks can agree on it. A second Ctrl-C is not held back."""

    def __init__(self, has_work_to_save: Callable[[], bool]) -> None:
        self._has_work_to_save = has_work_to_save
        self._seen: dict[int, float] = {}
        self._handlers: dict[int, Any] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            wanted = [each for each in _SIGNALS if signal.getsignal(each) not in (signal.SIG_IGN, None)]
            self._handlers = {each: signal.signal(each, self._hold) for each in wanted}
        try:
            yield
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        waited = time.monotonic() - self._seen.setdefault(number, time.monotonic())
        if not self._has_work_to_save() or (number == signal.SIGINT and waited > _ECHO_SECONDS):
            self.deliver(signal.Signals(number))

    def agreed(self) -> signal.Signals | None:
        """One that any rank has seen. All ranks must call this."""
        counts = summed([int(each in self._seen) for each in _SIGNALS])
        return next((each for each, count in zip(_SIGNALS, counts, strict=True) if count), None)

    def deliver(self, number: signal.Signals) -> None:
        """It returns only if the program has a handler of its own that does."""
        self._seen.pop(number, None)
        if not callable(handler := self._handlers.get(number)):
            raise Stopped(128 + number)
        handler(number, None)


def _add_to_message(error: BaseException, text: str) -> None:
    if isinstance(error, ValueError | OSError | FloatingPointError) and len(error.args) == 1:
        error.args = (f"{error} {text}",)
    elif isinstance(error, KeyboardInterrupt):
        note(f"The run was stopped. {text}")
    else:
        error.add_note(text)


class Stopping(SafeCheckpoints):
    _signals: StopSignals | None = None
    _step_start: StepStart | None = None
    _updated_from: int | None = None  # The step count at which the latest update began.
    _first_step: int | None = None

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._first_step = self._step_start = self._updated_from = None
        self._signals = StopSignals(self._has_trained)
        with self._signals.listening():
            try:
                return super().train(*args, **kwargs)
            except (Exception, KeyboardInterrupt) as error:
                if is_on_all_ranks(error) and self._can_save():
                    _add_to_message(error, self._save_to_resume())
                elif self._first_step == self.state.global_step == 0:
                    _add_to_message(error, "Nothing had been trained yet.")
                raise

    def _has_trained(self) -> bool:
        return self._first_step is not None and self.state.global_step > self._first_step

    def _can_save(self) -> bool:
        is_mid_update = self._updated_from == self.state.global_step
        return self._has_trained() and not (is_mid_update or self._save_has_failed)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._first_step is None:
            self._first_step = self.state.global_step
            norms = (module for module in self.model.modules() if getattr(module, "track_running_stats", False))
            self._statistics = [buffer for module in norms for buffer in module.buffers()]
            if self._lacks_its_evaluation():
                self.control.should_evaluate, self.control.should_log = True, False
                names = "model", "trial", "epoch", "ignore_keys_for_eval", "start_time"
                self._maybe_log_save_evaluate(self._tr_loss, None, *(kwargs[name] for name in names))
        super()._run_epoch(*args, **kwargs)

    def _lacks_its_evaluation(self) -> bool:
        """Whether the run was stopped by a failure in the evaluation of the step that it resumes from."""
        state, strategy = self.state, self.args.eval_strategy
        if not state.global_step or strategy == "no":
            return False
        place, period = (state.global_step, state.eval_steps) if strategy == "steps" else (state.epoch, 1)
        logged = (name for entry in state.log_history if entry["step"] == state.global_step for name in entry)
        return place % period == 0 and place >= self.args.eval_delay and not any(x.startswith("eval_") for x in logged)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        if not isinstance(self.callback_handler.train_dataloader, DataLoaderDispatcher):  # That has collectives.
            with together():
                epoch_iterator = iter(list(islice(epoch_iterator, num_batches)))
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with deepspeed_update_held_back(self.accelerator):
            loss = self._micro_batch(*args, **kwargs)
            self._tally.watch(loss)
            if self.accelerator.sync_gradients:  # All ranks now learn whether any loss of the step was not finite.
                self._tally.close_step(self.state.global_step)
                self._updated_from = self.state.global_step
        return loss

    def _micro_batch(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().training_step(*args, **kwargs)

    @cached_property
    def _tally(self) -> Tally:
        return Tally(self.args.device)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._step_start = StepStart.now(self.state.global_step, self.args.device, self._statistics)
        if self._signals is not None and (number := self._signals.agreed()):
            note(
                f"The run was stopped by {number.name} after step {self.state.global_step:,}. {self._save_to_resume()}"
            )
            self._signals.deliver(number)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._first_step = None  # The best checkpoint's weights may now take the place of the last step's.
        return super()._finalize_training(*args, **kwargs)

    def _save_to_resume(self) -> str:
        """Save the run as it was before any step that could not be finished, and say so. All ranks must call this."""
        if self._step_start is not None and self._step_start.step == self.state.global_step:
            self._step_start.restore()
        self.model.zero_grad()
        if not self._has_whole_checkpoint():
            with shadowed(self.args, "save_only_model", False):
                self._save_checkpoint(self.model_wrapped, self._trial)
        folder = self._checkpoint_folder(self._trial)
        return f"The run is saved in {folder}. Go on from there with `resume_from_checkpoint: true`."
