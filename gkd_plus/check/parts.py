"""Checks of one fast path at a time. Each returns its error against the plain reference."""

import warnings

import torch
from transformers import GenerationConfig
from transformers.utils import is_flash_attn_2_available

from ..generation.sampling import Sampling, sample
from ..layouts.checked import CheckedLayout
from ..layouts.padded import PaddedLayout
from ..losses.divergences import DIVERGENCES
from ..losses.functional import fused_divergence_loss
from ..losses.kernel_choice import KernelMismatchWarning
from ..models.replica import replica
from ..setup.layouts import causal_layout
from ..types import Row
from . import reference
from .bench import VOCAB, Bench, rows


class Skipped(Exception):
    """The path does not exist on this machine."""


def loss(bench: Bench, dtype: torch.dtype) -> float:
    """The value and both gradients of every divergence. On CUDA this runs the Triton kernel."""
    generator, errors = torch.Generator().manual_seed(0), []
    sides = [(torch.randn(size, 64, generator=generator) / 2).to(bench.device, dtype) for size in (96, 9000) * 2]
    for name in DIVERGENCES:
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


def padding_free(bench: Bench, attention: str, dtype: torch.dtype) -> float:
    """Logits and gradients of rows laid end to end, against each row alone."""
    if "flash" in attention and not is_flash_attn_2_available():
        raise Skipped("flash-attn is not installed")
    fast, plain = bench.load("student", attn_implementation=attention, dtype=dtype), bench.load("student")
    layout = causal_layout(fast, "student", True, PaddedLayout(bench.device))
    if isinstance(layout, CheckedLayout):  # It would hide a fault by padding instead.
        layout = layout.fast
    packed = layout.pack([Row(row["input_ids"], row["labels"]) for row in rows(5)])
    flat = packed.places["layers"].select(fast(**packed.inputs, use_cache=False).logits)
    logits = flat, reference.supervised_logits(plain, rows(5))
    gradients = [
        torch.autograd.grad(values.float().logsumexp(-1).sum(), list(model.parameters()))
        for values, model in zip(logits, (fast, plain), strict=True)
    ]
    return worst([reference.relative_error(logits[:1], logits[1:]), reference.relative_error(*gradients)])


@torch.no_grad()
def greedy_sampler(bench: Bench) -> float:
    """The most by which a chosen token's logit is below the best. Comparing tokens would fail at every near tie."""
    model = bench.load("adapter")
    prompts = [row["input_ids"] for row in rows(8)]
    config = GenerationConfig(do_sample=False, max_new_tokens=80, eos_token_id=list(range(2, VOCAB, 40)))
    gaps = []
    for prompt, new in zip(prompts, sample(replica(model), prompts, Sampling(config, bench.device), 0), strict=True):
        logits = reference.logits(model, prompt + new)[len(prompt) - 1 : -1]
        gaps += (logits.amax(-1) - logits[range(len(new)), new]).tolist()
    return worst(gaps)


@torch.no_grad()
def random_sampler(bench: Bench) -> float:
    """The largest difference between a token's share of many draws and its probability."""
    model, prompt, draws, vocab = bench.load("adapter"), [5, 6, 7], 8000, 12
    config = GenerationConfig(do_sample=True, temperature=0.7, max_new_tokens=1)
    drawn = sample(replica(model), [prompt] * draws, Sampling(config, bench.device, 2000, vocab), 0)
    shares = torch.tensor(drawn).flatten().bincount(minlength=vocab) / draws
    return (shares - (reference.logits(model, prompt)[-1, :vocab].cpu() / 0.7).softmax(-1)).abs().max().item()


def worst(errors: list[float]) -> float:
    """Unlike Python's `max`, this never hides a NaN."""
    return torch.tensor(errors).max().item()
