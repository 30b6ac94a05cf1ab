"""Checks of one fast path at a time. Each returns its error against the plain reference.

A path that has failed its own check at its first use, and has fallen back, gets an infinite error.
"""

import math
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import is_flash_attn_2_available

from ..core.distributed import any_rank
from ..generation.fixed_decoder import FixedShapeDecoder
from ..generation.sampling import sample
from ..generation.settings import Sampling
from ..layouts.flat import FlatLayout, SharedPrefixLayout
from ..losses.divergences import FORMULAS
from ..losses.functional import fused_divergence_loss
from ..losses.kernel_choice import KernelMismatchWarning
from ..models.fast import varlen
from ..models.fast.end_to_end import EndToEnd, Verdict
from ..models.replica import OwnWeights, replica
from ..types import Layout, Row
from . import reference
from .bench import VOCAB, Bench, rows


class Skipped(Exception):
    """The path does not exist on this machine."""


def loss(bench: Bench, dtype: torch.dtype) -> float:
    """The value and both gradients of each divergence that the Triton kernel has. On CUDA this runs that kernel."""
    generator, errors = torch.Generator().manual_seed(0), []
    sides = [(torch.randn(size, 64, generator=generator) / 2).to(bench.device, dtype) for size in (96, 9000) * 2]
    for name in (name for name, formula in FORMULAS.items() if formula.in_kernel):
        fast = [side.clone().requires_grad_() for side in sides[:2]]
        with warnings.catch_warnings():
            warnings.simplefilter("error", KernelMismatchWarning)
            actual = fused_divergence_loss(fast[0], fast[1], sides[2], sides[3], divergence=name)
        plain = [side.cpu().double().requires_grad_() for side in sides]
        exact = plain[0] @ plain[1].T, plain[2] @ plain[3].T
        # As a head in `dtype` gives them.
        rounded = [logits + (logits.to(dtype) - logits).detach() for logits in exact]
        expected = reference.divergence(rounded[0], rounded[1], name).mean()
        errors.append(reference.relative_error([actual], [expected]))
        errors.append(
            reference.relative_error(torch.autograd.grad(actual, fast), torch.autograd.grad(expected, plain[:2]))
        )
    return worst(errors)


def row_by_row(bench: Bench, dtype: torch.dtype) -> float:
    model = bench.load("student", dtype=dtype)
    probed = EndToEnd(model, "student", bench.device)
    probed.one_call = False
    return math.inf if probed.verdict != Verdict() else _end_to_end(bench, model, SharedPrefixLayout(probed), rows(5))


def in_one_call(bench: Bench, dtype: torch.dtype) -> float:
    """With an opening that is too short to be shared, and with one that is shared."""
    model = bench.load("student", dtype=dtype)
    layout = SharedPrefixLayout(EndToEnd(model, "student", bench.device))
    if any_rank(not varlen.has_kernel(bench.device)):
        raise Skipped("it needs an NVIDIA GPU from Ampere on")
    if not layout.model.one_call:
        return math.inf
    return worst([_end_to_end(bench, model, layout, rows(5, opening)) for opening in (4, varlen.LEAST_SHARED)])


def flash_attention(bench: Bench, dtype: torch.dtype) -> float:
    if not is_flash_attn_2_available():
        raise Skipped("flash-attn is not installed")
    model = bench.load("student", attn_implementation="flash_attention_2", dtype=dtype)
    return _end_to_end(bench, model, FlatLayout(bench.device), rows(5))


def _end_to_end(bench: Bench, fast: PreTrainedModel, layout: Layout, data: list[dict[str, list[int]]]) -> float:
    """Logits and gradients of rows laid end to end, against each row alone."""
    plain, packed = bench.load("student"), layout.pack([Row(row["input_ids"], row["labels"]) for row in data])
    flat = packed.places["layers"].select(fast(**packed.inputs, use_cache=False).logits)
    logits = flat, reference.supervised_logits(plain, data)
    gradients = [
        torch.autograd.grad(values.float().logsumexp(-1).sum(), list(model.parameters()))
        for values, model in zip(logits, (fast, plain), strict=True)
    ]
    return worst([reference.relative_error(logits[:1], logits[1:]), reference.relative_error(*gradients)])


@torch.no_grad()
def greedy_sampler(bench: Bench, fixed_shapes: bool, dtype: torch.dtype = torch.float32) -> float:
    """The most by which a chosen token's logit is below the best. Comparing tokens would fail at every near tie.

    With fixed shapes it samples again after an update, from a copy that is refreshed in place.
    """
    model, decoder = bench.load("adapter"), FixedShapeDecoder("student", bench.device, fixed_shapes)
    prompts = [row["input_ids"] for row in rows(8)]
    config = GenerationConfig(do_sample=False, max_new_tokens=80, eos_token_id=list(range(2, VOCAB, 40)))
    own: OwnWeights = {}
    gaps = []
    for _ in range(2 if fixed_shapes else 1):
        with torch.autocast(bench.device.type, dtype) if dtype != torch.float32 else nullcontext():
            copy = replica(model, linear_dtype=dtype, own=own)
            written = sample(copy, prompts, Sampling(config, bench.device), 0, decoder=decoder)
        for prompt, new in zip(prompts, written, strict=True):
            logits = reference.logits(model, prompt + new)[len(prompt) - 1 : -1]
            gaps += (logits.amax(-1) - logits[range(len(new)), new]).tolist()
        for name, weight in model.named_parameters():
            weight.mul_(-1 if "lora_B" in name else 1)
    return worst(gaps) if _has_held(decoder, model, fixed_shapes) else math.inf


@torch.no_grad()
def random_sampler(bench: Bench, fixed_shapes: bool) -> float:
    """The largest difference between a token's share of many draws and its probability, under all four filters.

    The first token is forced, so that the decoding loop draws the second.
    """
    model, decoder = bench.load("adapter"), FixedShapeDecoder("student", bench.device, fixed_shapes)
    prompt, draws, vocab = [5, 6], 8000, 12
    settings: dict[str, Any] = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3}
    config = GenerationConfig(do_sample=True, max_new_tokens=2, forced_bos_token_id=7, **settings)
    drawn = sample(replica(model), [prompt] * draws, Sampling(config, bench.device, 250, vocab), 0, decoder=decoder)
    shares = torch.tensor(drawn)[:, 1].bincount(minlength=vocab) / draws
    expected = reference.next_token(reference.logits(model, [*prompt, 7])[-1, :vocab], [*prompt, 7], **settings)
    return (shares - expected).abs().max().item() if _has_held(decoder, model, fixed_shapes) else math.inf


def _has_held(decoder: FixedShapeDecoder, model: PreTrainedModel, fixed_shapes: bool) -> bool:
    return decoder.is_on == fixed_shapes and not decoder.fails_with_padding(model)


def worst(errors: list[float]) -> float:
    """Unlike Python's `max`, this never hides a NaN."""
    return torch.tensor(errors).max().item()
