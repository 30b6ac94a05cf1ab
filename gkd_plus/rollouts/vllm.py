"""Student sampling through TRL's `VLLMGeneration`."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from typing import Any

from accelerate import Accelerator
from peft import PeftConfig
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments, set_seed
from trl.generation.vllm_generation import VLLMGeneration

from .._compat import shadowed
from ..distributed import gathered, note, rank
from ..generation.sampling import Ids, Sampling
from ..types import Row

# The settings of a generation config that vLLM has too, each with the value that turns it off.
_FILTERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def refuse_for_vllm(config: PreTrainedConfig, peft_config: PeftConfig | None, custom_sampling: bool) -> None:
    """What is known before the weights load. `config` is the student's."""
    if custom_sampling:
        raise ValueError("vLLM does not call your `generate_on_policy_outputs`. Drop the override, or `use_vllm`.")
    if not config.name_or_path:
        raise ValueError("vLLM loads the student from disk. Save it and pass its folder, or drop `use_vllm`.")
    copied = {"lm_head", "embed_tokens"} & set(getattr(peft_config, "modules_to_save", None) or ())
    if copied and config.tie_word_embeddings and not getattr(peft_config, "ensure_weight_tying", False):
        raise ValueError(
            f"`modules_to_save` trains {sorted(copied)} apart from the layer that it is tied to, and vLLM holds the "
            "two as one tensor. Drop `use_vllm`, or train one shared copy: "
            "`LoraConfig(modules_to_save=['embed_tokens'], ensure_weight_tying=True)`."
        )


class VllmSampler:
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
        self.width = model.config.get_text_config().vocab_size
        set_seed(args.seed)  # A colocated engine has reseeded the process.
        if args.vllm_mode == "server":
            note("`seed` does not reach a vLLM server. Its samples follow the `--seed` that it was started with.")

    def completions(self, rows: Sequence[Row], sampling: Sampling, seed: int) -> Ids:
        """All ranks must call this, once a step."""
        engine, config, prompts = self.engine, sampling.config, [row.prompt for row in rows]
        if unknown := sorted(set(sampling.extra_settings) - set(_FILTERS)):
            raise ValueError(f"`generation_config` sets {unknown}, which vLLM is not given. Unset it, or `use_vllm`.")
        for name, off in _FILTERS.items():
            setattr(engine, name, getattr(config, name) or off)
        engine.temperature = (config.temperature or 1.0) if config.do_sample else 0.0
        engine.max_completion_length = config.max_new_tokens
        engine.generation_kwargs["stop_token_ids"] = sorted(sampling.stop_ids)
        if banned := [*sampling.banned, *range(sampling.vocab or self.width, self.width)]:
            engine.generation_kwargs["logit_bias"] = dict.fromkeys(banned, -100.0)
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
