"""Student sampling through TRL's `VLLMGeneration`."""

from dataclasses import fields
from typing import Any

from trl.generation.vllm_generation import VLLMGeneration

from .sampling import Ids, Sampling


class VllmSampler:
    def __init__(self, model: Any, accelerator: Any, tokenizer: Any, args: Any) -> None:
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
        self.width = model.config.get_text_config().vocab_size

    def __call__(self, prompts: Ids, sampling: Sampling) -> Ids:
        """All ranks must call this, once a step."""
        engine, config = self.engine, sampling.config
        engine.temperature = config.temperature if config.do_sample else 0.0
        engine.max_completion_length = config.max_new_tokens
        engine.generation_kwargs["stop_token_ids"] = sorted(sampling.stop_ids)
        if banned := [*sampling.banned, *range(sampling.vocab or self.width, self.width)]:
            engine.generation_kwargs["logit_bias"] = dict.fromkeys(banned, -100.0)
        engine.sync_weights()
        completions = engine.generate(prompts=prompts, images=None, num_generations=1)[1]
        return [list(ids)[: sampling.room(prompt)] for prompt, ids in zip(prompts, completions, strict=True)]
