"""A trainer's evaluation loop: the loss over a whole set, and then the samples."""

from collections.abc import Iterable
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput
from transformers.utils import ModelOutput

from ...core._compat import shadowed
from ...core.distributed import gather_rows, reshard, together
from ...data.batching.batches import BOOKKEEPING, Tensors
from ...data.batching.lazy_batch import Batch
from ...evaluation.loss import LossEvaluation
from ...evaluation.models import Evaluation, TeachersAnswers
from ...layouts.collated import media_keys
from ...models.tying import without_peft
from ...terms.divergence import DivergenceTerm
from .base import hook
from .rows import RowHooks


class EvaluationHooks(RowHooks):
    _evaluating: tuple[Evaluation | None, LossEvaluation] | None = None

    @cached_property
    def _teachers_answers(self) -> TeachersAnswers:
        return TeachersAnswers()

    def _start_evaluation(self, batches: Iterable[Tensors]) -> tuple[Evaluation | None, LossEvaluation]:
        """The first is None in a trainer that never samples. All ranks must call this."""
        parts = self.distillation_parts
        plan, samples = parts.plan, None
        if parts.sampled is not None:
            is_scored = plan.options.eval_generate or getattr(self.args, "predict_with_generate", False)
            with together():
                rows = [self._rows(batch) for batch in (batches if is_scored else ())]
            divergence = parts.loaded.all_of(DivergenceTerm)[0].divergence
            known = TeachersAnswers() if plan.teacher_changes else self._teachers_answers
            samples = Evaluation(plan, parts.step, parts.loaded, parts.sampling, divergence, rows, known)
        sampler = samples.by_student if samples and plan.scores_any_row else None
        return samples, LossEvaluation(parts.step, parts.terms_for_evaluation(), sampler)

    def teachers_sample_metrics(self) -> dict[str, float]:
        """Evaluates the teacher as if it were the student, if it can write answers."""
        samples, _ = self._start_evaluation(self.get_eval_dataloader())
        folder = self.run_folder if self.args.should_save else None
        return samples.scores("teacher", 0, folder, of_teacher=True) if samples and samples.teacher_writes else {}

    @hook
    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        samples, loss = evaluating = self._start_evaluation(dataloader)
        try:
            # With `torch_compile`, `Trainer` would leave a student that has not been trained yet out of FSDP.
            with shadowed(self, "_evaluating", evaluating), shadowed(self.args, "torch_compile", False):
                arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
                output = super().evaluation_loop(*arguments)
            means = loss.finish()
            if samples is not None and samples.plan.options.eval_generate:
                folder = self.run_folder if self.args.should_save else None
                measures = samples.scores(metric_key_prefix, self.state.global_step, folder)
                means |= {f"sample_{name}": value for name, value in measures.items()}
        finally:
            reshard(self.model)
        # Trainer's own is a mean of batch means. Ours is missing only if a subclass has replaced `prediction_step`.
        if loss.has_run:
            output.metrics.pop(f"{metric_key_prefix}_loss", None)
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in means.items()})
        return output

    @hook
    def prediction_step(
        self, model: nn.Module, inputs: Tensors, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        evaluating, rows = self._evaluating or self._start_evaluation([inputs]), self._rows(inputs)
        is_real = any(row.source != "filler" for row in rows)
        self.gather_function = partial(gather_rows, count=len(inputs["input_ids"]) if is_real else 0)
        with torch.no_grad(), self.compute_loss_context_manager(), shadowed(self, "_evaluating", evaluating):
            rows = evaluating[1].prepare(rows)
            loss = self.compute_loss(model, self._prepare_inputs(Batch.of(rows, self.distillation_parts.plan.batches)))
            assert isinstance(loss, Tensor)
            evaluating[1].record(loss, rows)
            return (loss, None, None) if prediction_loss_only else (loss, *self._predictions(model, inputs))

    def _predictions(self, model: nn.Module, inputs: Tensors) -> tuple[Tensor, Tensor]:
        return self._plain_outputs(model, inputs)["logits"], self._prepare_input(inputs["labels"])

    def _plain_outputs(self, model: nn.Module, inputs: Tensors) -> ModelOutput:
        """The student's ordinary outputs, whose logits line up with `inputs["labels"]`."""
        keys = [key for key in ("input_ids", "attention_mask") if key in inputs]
        if "position_ids" in inputs or media_keys(self._rows(inputs)[0], without_peft(self.model)):
            keys = [key for key in inputs if key not in BOOKKEEPING]
        given = dict(self._prepare_inputs({key: inputs[key] for key in keys}))
        if (image_inputs := self.distillation_parts.plan.student.image_inputs) is not None:
            images = [row.images for row in self._rows(inputs)]
            given |= image_inputs.inputs(images, given["input_ids"], without_peft(self.model).dtype)
        outputs = model(**given, use_cache=False)
        outputs["logits"] = outputs["logits"][:, -inputs["input_ids"].shape[1] :]  # Without a tuned prompt's.
        return outputs
