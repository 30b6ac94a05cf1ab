"""Student sampling through TRL's `VLLMGeneration`."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from typing import Any

from accelerate import Accelerator
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments, set_seed
from trl.generation.vllm_generation import VLLMGeneration

from .._compat import shadowed
from ..distributed import gathered, note, rank
from ..generation.picking import filters_of
from ..generation.sampling import Writer
from ..generation.settings import Ids, Sampling
from ..types import Row


class VllmSampler:
    is_frozen = False

    def __init__(
        self,
        model: PreTrainedModel,
        accelerator: Accelerator,
        tokenizer: PreTrainedTokenizerBase,
        args: TrainingArguments,
    ) -> None:
        names = [field.name for field in fields(args) if field.name.startswith("vllm_")]
        window = args.per_device_train_batch_size * args.gradient_accumulation_steps
        self.engine = VLLMGeneration(
            model,
            accelerator,
            tokenizer,
            max_num_seqs=window * args.vllm_tensor_parallel_size,
            trust_remote_code=args.trust_remote_code,
            logprobs=None,
            **{name.removeprefix("vllm_"): getattr(args, name) for name in names},
        )
        self.own_settings = dict(getattr(args, "generation_kwargs", None) or {})  # In vLLM's own terms.
        self.width = model.config.get_text_config().vocab_size
        set_seed(args.seed)  # A colocated engine has reseeded the process.
        if args.vllm_mode == "server":
            note("`seed` does not reach a vLLM server. Its samples follow the `--seed` that it was started with.")

    def frozen(self) -> Writer:
        """For several calls between two updates."""
        self.engine.sync_weights()
        writer = copy.copy(self)
        writer.is_frozen = True
        return writer

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        """All ranks must call this."""
        engine, config, prompts = self.engine, sampling.config, [row.prompt for row in rows]
        if unknown := sampling.extra_settings:
            raise ValueError(f"`generation_config` sets {unknown}, which vLLM is not given. Unset it, or `use_vllm`.")
        for name, value in filters_of(config).items():
            setattr(engine, name, value)
        engine.temperature = (config.temperature or 1.0) if config.do_sample else 0.0
        engine.max_completion_length = config.max_new_tokens
        engine.generation_kwargs |= {"stop_token_ids": sorted(sampling.stop_ids)} | self.own_settings
        if banned := [*sampling.banned, *range(sampling.vocab or self.width, self.width)]:
            engine.generation_kwargs["logit_bias"] = dict.fromkeys(banned, -100.0)
        if not self.is_frozen:
            engine.sync_weights()
        with self._seeded(seed):
            completions = engine.generate(prompts=prompts, images=None, num_generations=1)[1]
        return [list(ids)[: sampling.room(prompt)] for prompt, ids in zip(prompts, completions, strict=True)]

    def _seeded(self, seed: int) -> AbstractContextManager[None]:
        """TRL gives all prompts the same settings. With one seed among them, all rows would draw the same noise."""
        if self.engine.mode == "server":
            return nullcontext()
        seed = gathered([seed])[rank() - rank() % self.engine.tensor_parallel_size]  # A group's ranks must agree.
        generate = self.engine.llm.generate

        def with_a_seed_each(prompts: list[Any], sampling_params: Any, **options: Any) -> Any:
            each = [copy.deepcopy(sampling_params) for _ in prompts]
            for index, params in enumerate(each):
                params.seed = seed + index
            return generate(prompts, sampling_params=each, **options)

        return shadowed(self.engine.llm, "generate", with_a_seed_each)
