"""A run's sampling settings."""

import copy
import math
from dataclasses import replace

from transformers import GenerationConfig

from ..config.encoders import students_encoder
from ..config.plan import Plan
from ..data.batching.collator import pad_id
from ..data.encode.lengths import least
from .settings import Sampling


def generation_kwargs(plan: Plan) -> dict[str, bool | int | float]:
    options = plan.generation
    assert options is not None
    kwargs: dict[str, bool | int | float] = {
        "do_sample": options.temperature > 0,
        "max_new_tokens": options.max_new_tokens,
    }
    if options.temperature:
        kwargs |= {"temperature": options.temperature, "top_k": options.top_k, "top_p": options.top_p}
        kwargs |= {"min_p": options.min_p} if options.min_p else {}
    if options.repetition_penalty != 1:
        kwargs["repetition_penalty"] = options.repetition_penalty
    return kwargs | {"use_cache": True, "pad_token_id": pad_id(plan.student.tokenizer)}


def sampling_of(plan: Plan, students_own: GenerationConfig) -> Sampling:
    assert plan.generation is not None
    compatibility = plan.compatibility
    unwritable = set(plan.student.image_inputs.unwritable if plan.student.image_inputs else ())
    config = GenerationConfig(**generation_kwargs(plan), eos_token_id=compatibility.stop_ids or None)
    if plan.student.config.is_encoder_decoder:
        config.forced_bos_token_id = students_own.forced_bos_token_id
        unwritable |= {ids[0] for ids in students_own.bad_words_ids or () if len(ids) == 1}  # As Marian's padding is.
        config.max_new_tokens = min(config.max_new_tokens, plan.positions or config.max_new_tokens)
    if unknown := config.update(**plan.generation.own_generation_settings()):
        raise ValueError(f"`generation_kwargs` has {list(unknown)}, which a `GenerationConfig` does not. Correct it.")
    names = ("generation_kwargs", "target_language") if plan.is_seq2seq else ()
    return Sampling(
        config,
        plan.args.device,
        plan.generation.generation_batch_size,
        compatibility.vocab,
        banned=tuple(sorted(compatibility.student_only | unwritable)),
        max_length=students_encoder(plan, training=True).budget.total,
        own_options=tuple((name, getattr(plan.args, name)) for name in names),
    )


def with_room_for(plan: Plan, sampling: Sampling, answer: int) -> Sampling:
    """An evaluation's samples have room for an `answer` of so many tokens, unless the user has set their length."""
    length = sampling.config.max_new_tokens
    if length is None or answer <= length:
        return sampling
    if length != type(plan.args).max_new_tokens or plan.args.has_first_rules:
        plan.say_once(
            f"Samples end after {length:,} tokens, and an evaluation answer has {answer:,}. Raise `max_new_tokens`."
        )
        return sampling
    config = copy.deepcopy(sampling.config)
    config.max_new_tokens = least(math.ceil(1.25 * answer), plan.positions)  # A model is often wordier.
    return replace(sampling, config=config)
