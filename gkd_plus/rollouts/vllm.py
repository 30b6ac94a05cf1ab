"""Student sampling through TRL's `VLLMGeneration`."""

import copy
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from typing import Any

from accelerate import Accelerator
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments, set_seed
from trl.generation.vllm_generation import VLLMGeneration

from ..core._compat import shadowed, vllm_server_models, without_weights
from ..core.distributed import gathered, note, rank, together
from ..data.encode.lengths import UNBOUNDED
from ..generation.picking import filters_of
from ..generation.sampling import Writer
from ..generation.settings import Ids, Sampling
from ..models.projections import PREFIX
from ..types import Row

_REQUESTS_AT_ONCE = 8


class VllmSampler:
    is_frozen = False

    def __init__(
        self,
        model: PreTrainedModel,
        accelerator: Accelerator,
        tokenizer: PreTrainedTokenizerBase,
        args: TrainingArguments,
        longest_row: int | None,
    ) -> None:
        names = [field.name for field in fields(args) if field.name.startswith("vllm_")]
        options = {name.removeprefix("vllm_"): getattr(args, name) for name in names}
        options["max_model_length"] = options["max_model_length"] or longest_row  # Or it would reserve the model's.
        window = args.per_device_train_batch_size * args.gradient_accumulation_steps
        self.engine = VLLMGeneration(
            model,
            accelerator,
            tokenizer,
            max_num_seqs=window * args.vllm_tensor_parallel_size,
            trust_remote_code=args.trust_remote_code,
            logprobs=None,
            **options,
        )
        without_weights(self.engine, PREFIX)
        self.context = _servers_context(self.engine) if args.vllm_mode == "server" else options["max_model_length"]
        self.own_settings = dict(getattr(args, "generation_kwargs", None) or {})  # In vLLM's own terms.
        self.own_settings.pop("max_tokens", None)  # It has become `max_new_tokens`.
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
        with together():
            rooms = [self._room(prompt, sampling) for prompt in prompts]
        with self._each_with_its_room(gathered(rooms)) if engine.mode == "server" else self._seeded(seed):
            completions = engine.generate(prompts=prompts, images=None, num_generations=1)[1]
        return [list(ids)[:room] for room, ids in zip(rooms, completions, strict=True)]

    def _room(self, prompt: list[int], sampling: Sampling) -> int:
        if self.context is not None and len(prompt) >= self.context:
            raise ValueError(
                f"A prompt has {len(prompt):,} tokens, and vLLM takes {self.context:,}. Raise its length "
                "(`vllm_max_model_length`, or a server's `--max-model-len`), or set `max_length`."
            )
        return min(sampling.room(prompt), (self.context or UNBOUNDED + len(prompt)) - len(prompt))

    def _each_with_its_room(self, rooms: list[int]) -> AbstractContextManager[None]:
        """Rank 0 would send all ranks' prompts with one length, and a server refuses any that does not fit."""
        if rank() > 0:
            return nullcontext()
        generate = self.engine.vllm_client.generate

        def by_room(prompts: Ids, **options: Any) -> dict[str, Any]:
            def ask(room: int) -> Iterator[list[int]]:
                alike = [prompt for prompt, own in zip(prompts, rooms, strict=True) if own == room]
                return iter(generate(prompts=alike, **options | {"max_tokens": room})["completion_ids"])

            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                written = dict(zip(set(rooms), pool.map(ask, set(rooms)), strict=True))
            return {"prompt_ids": prompts, "completion_ids": [next(written[room]) for room in rooms], "logprobs": None}

        return shadowed(self.engine.vllm_client, "generate", by_room)

    def _seeded(self, seed: int) -> AbstractContextManager[None]:
        """TRL gives all prompts the same settings. With one seed among them, all rows would draw the same noise."""
        seed = gathered([seed])[rank() - rank() % self.engine.tensor_parallel_size]  # A group's ranks must agree.
        generate = self.engine.llm.generate

        def with_a_seed_each(prompts: list[Any], sampling_params: Any, **options: Any) -> Any:
            each = [copy.deepcopy(sampling_params) for _ in prompts]
            for index, params in enumerate(each):
                params.seed = seed + index
            return generate(prompts, sampling_params=each, **options)

        return shadowed(self.engine.llm, "generate", with_a_seed_each)


def _servers_context(engine: VLLMGeneration) -> int | None:
    """All ranks must call this."""
    with together():
        own = [vllm_server_models(engine.vllm_client)[0].get("max_model_len")] if rank() == 0 else []
    return gathered(own)[0]
