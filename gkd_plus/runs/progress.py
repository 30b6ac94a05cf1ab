"""One progress bar, with the loss and the tokens a second. Trackers and `trainer_state.json` get every value."""

import time
from collections.abc import Callable, Mapping

from transformers import ProgressCallback, Trainer, TrainerControl, TrainerState, TrainingArguments

from ..core.terminal import printable
from ..report.results import TEXT_METRICS, is_of_a_group

_NOT_SHOWN = ("runtime", "per_second", "_time", "entropy", "top1_agreement", "num_tokens", "sample_repetition")


class ProgressBar(ProgressCallback):
    def __init__(self, tokens: Callable[[], int], metrics: list[str]) -> None:
        """`tokens` counts those trained on so far, and `metrics` are the task metrics that were asked for."""
        super().__init__()
        self._tokens, self._shown, self._started = tokens, {"loss": "-"}, (0.0, 0)
        unasked = [name for name in (TEXT_METRICS if metrics else TEXT_METRICS[3:]) if name not in metrics]
        unasked += [f"{name}_rows" for name in unasked]
        self._not_shown = (*_NOT_SHOWN, *(f"sample_{name}" for name in unasked))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        super().on_train_begin(args, state, control, **kwargs)
        self._started = time.perf_counter(), self._tokens()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        since, before = self._started
        if tokens := self._tokens() - before:
            self._shown["tokens/s"] = f"{tokens / (time.perf_counter() - since):,.0f}"
        self._started = time.perf_counter(), self._tokens()
        if self.training_bar is not None:
            self.training_bar.set_postfix(self._shown, refresh=False)
        super().on_step_end(args, state, control, **kwargs)

    def on_prediction_step(self, *args: object, **kwargs: object) -> None:
        if self.training_bar is None:
            super().on_prediction_step(*args, **kwargs)
        else:
            self.training_bar.set_description("Evaluating")

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Mapping[str, float],
        **kwargs: object,
    ) -> None:
        if self.training_bar is None:
            return
        if "loss" in logs:
            self._shown["loss"] = f"{logs['loss']:.4g}"
            self.training_bar.set_postfix(self._shown)
        names = [name for name in logs if name.startswith("eval_") and not name.endswith(self._not_shown)]
        if names := [name for name in names if not is_of_a_group(name)]:
            values = ", ".join(f"{name.removeprefix('eval_')} {_short(logs[name])}" for name in names)
            self.training_bar.set_description("")
            self.training_bar.write(printable(f"Step {state.global_step}: {values}"))
            self._started = time.perf_counter(), self._tokens()


def _short(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)[:40]


def use_progress_bar(trainer: Trainer, tokens: Callable[[], int] = int, metrics: list[str] | None = None) -> None:
    """In place of Trainer's own bar. A notebook's table, or a user's own callback, stays."""
    if any(type(callback) is ProgressCallback for callback in trainer.callback_handler.callbacks):
        trainer.remove_callback(ProgressCallback)
        trainer.add_callback(ProgressBar(tokens, metrics or []))
