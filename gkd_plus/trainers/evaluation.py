"""The evaluation side of every token-level trainer."""

from functools import partial
from typing import Any

import torch

from ..data.layouts import Batch
from ..distributed import gather_rows, reshard
from ..tally import Tally
from .distiller import Distiller


class EvaluatingDistiller(Distiller):
    """Evaluation gives the mean over all supervised tokens, and each row once and in order, on any number of ranks."""

    def evaluation_loop(
        self: Any,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        inherited = super().evaluation_loop  # type: ignore[misc]
        loop = partial(inherited, dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if self._objective is None:
            return loop()
        self._eval_tally = Tally()
        try:
            output = loop()
        finally:
            reshard(self.model)
        means, weights = self._eval_tally.flush(), self._weights()
        terms = {"divergence": weights.distill, "cross_entropy": weights.ce}
        terms |= {"hidden_loss": weights.hidden, "encoder_hidden_loss": weights.hidden}
        output.metrics.pop(f"{metric_key_prefix}_loss", None)
        if "entropy" in means:
            means["loss"] = sum(weight * means.get(name, 0) for name, weight in terms.items() if weight)
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in means.items()})
        return output

    def _eval_batch(self: Any, inputs: Batch) -> Batch:
        return self._aligned(inputs)

    def _predictions(self: Any, model: Any, inputs: Batch) -> tuple[Any, Any]:
        return self._plain_outputs(model, inputs)["logits"], self._prepare_input(inputs["labels"])

    def prediction_step(
        self: Any, model: Any, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        if self._objective is None:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)  # type: ignore[misc]
        self.gather_function = partial(gather_rows, count=0 if inputs.get("filler") else len(inputs["input_ids"]))
        with torch.no_grad(), self.compute_loss_context_manager():
            batch = self._eval_batch(inputs)
            tally = getattr(self, "_eval_tally", None) or Tally()
            loss, _ = self._objective(model, batch, self._weights(), self._objective.token_counts(batch), tally)
            return (loss, None, None) if prediction_loss_only else (loss, *self._predictions(model, inputs))
