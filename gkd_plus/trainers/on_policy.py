"""What the trainers that generate share."""

import copy
from typing import Any

import torch
from transformers import GenerationConfig

from .._compat import disable_dropout_in_model
from ..data.collator import pad_id
from ..data.layouts import Batch, CausalLayout
from ..distributed import any_rank, is_sharded, rank
from ..evaluation.samples import SampleEvaluation
from ..generation.sampling import Ids, Sampling, sample
from ..losses.functional import IGNORE
from ..models.replica import replica
from ..rollouts.sources import choose_source, derived_seed
from ..setup.plan import Plan
from .evaluation import EvaluatingDistiller
from .window import collate


class OnPolicyDistiller(EvaluatingDistiller):
    """`lmbda`, `beta`, `seq_kd` and `generation_config` are read at every step, so a callback may schedule them."""

    _vllm: Any = None
    _eval_student: Any = None
    _sample_eval: SampleEvaluation | None = None

    def _start_distilling(self: Any, plan: Plan, layout: CausalLayout) -> None:
        args = self.args
        if args.disable_dropout:
            disable_dropout_in_model(self.model)
        self.lmbda = args.lmbda if plan.teacher else 0.0
        self.seq_kd, self.temperature = args.seq_kd, args.temperature
        self.generation_kwargs = {"do_sample": args.temperature > 0, "max_new_tokens": args.max_new_tokens}
        self.generation_kwargs |= (
            {"temperature": args.temperature, "top_k": 0, "top_p": 1.0} if args.temperature else {}
        )
        self.generation_kwargs |= {"use_cache": True, "pad_token_id": pad_id(plan.student.tokenizer)}
        self.generation_config = GenerationConfig(
            **self.generation_kwargs, eos_token_id=plan.compatibility.stop_ids or None
        )
        if plan.student.config.is_encoder_decoder:
            self.generation_config.forced_bos_token_id = self.model.generation_config.forced_bos_token_id
            self.generation_config.max_new_tokens = min(args.max_new_tokens, plan.positions or args.max_new_tokens)
        self._row_length = plan.encoder(training=True).budget.total
        self._teacher_samples: dict[tuple[int, ...], list[int]] = {}
        super()._start_distilling(plan, layout)
        self._check_cache()

    def _sampling(self: Any, temperature: float | None = None) -> Sampling:
        config, compatibility = self.generation_config, self._plan.compatibility
        if temperature is not None:
            config = copy.deepcopy(config)
            config.do_sample, config.temperature = temperature > 0, temperature or None
        banned = tuple(sorted(compatibility.student_only))
        return Sampling(
            config, self.args.device, self.args.generation_batch_size, compatibility.vocab, banned, self._row_length
        )

    def _student_for_sampling(self: Any) -> Any:
        """All ranks must call this, and use what it returns together."""
        model = self.accelerator.unwrap_model(self.model)
        spread = len(set(getattr(model, "hf_device_map", {}).values())) > 1
        if spread or (is_sharded(model) and not self.args.ds3_gather_for_generation):
            return model
        with self.accelerator.autocast():
            device = self.args.device.type
            return replica(
                model, linear_dtype=torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            )

    def _sample_student(self: Any, prompts: Ids, sampling: Sampling, seed: int) -> Ids:
        model = self._student_for_sampling() if self._eval_student is None else self._eval_student
        with self.accelerator.autocast():
            return sample(model, prompts, sampling, seed)

    def _sources(self: Any, count: int) -> list[str]:
        return [choose_source(self.args.seed, self.state.global_step, i, self.lmbda, self.seq_kd) for i in range(count)]

    def _complete(self: Any, source: str, prompts: Ids) -> Ids:
        seed = derived_seed(source, self.args.seed, self.state.global_step, rank())
        if source == "teacher":
            return self._teacher.completions(prompts, self._sampling(), seed)
        if self._vllm is not None:
            return self._vllm(prompts, self._sampling(), seed)
        return self._sample_student(prompts, self._sampling(), seed)

    def _gathered_for_evaluation(self: Any) -> Any:
        """The student is gathered at most once an evaluation."""
        if self._eval_student is None:
            self._eval_student = self._student_for_sampling()
        return self._eval_student

    def _eval_completions(self: Any, prompts: Ids, source: str = "student") -> Ids:
        sampling, seed = self._sampling(self.args.eval_temperature), derived_seed("eval", self.args.seed, repr(prompts))
        if source == "teacher":
            return self._teacher.completions(prompts, sampling, seed)
        self._gathered_for_evaluation()
        return self._sample_student(prompts, sampling, seed)

    def _eval_batch(self: Any, inputs: Batch) -> Batch:
        """Rows that have no answer are scored on the student's own."""
        rows = self._layout.rows(inputs)
        real = [] if inputs.get("filler") else rows
        unanswered = [i for i, row in enumerate(real) if all(label == IGNORE for label in row.labels)]
        if self._sample_eval is not None:
            self._sample_eval.add(real)
        if self.teacher_model is not None and any_rank(bool(unanswered)):
            completions = self._eval_completions([rows[i].prompt for i in unanswered])
            for i, completion in zip(unanswered, completions, strict=True):
                rows[i] = self._layout.completed(rows[i].prompt, completion)._replace(own_sample=True)
        return self._prepare_inputs(collate(self._layout, rows))

    def evaluation_loop(
        self: Any,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._sample_eval = SampleEvaluation(self) if self.args.eval_generate else None
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
            if self._sample_eval is not None:
                means = self._sample_eval.finish(metric_key_prefix)
                output.metrics.update({f"{metric_key_prefix}_sample_{name}": value for name, value in means.items()})
            return output
        finally:
            self._eval_student = self._sample_eval = None
