"""The first steps of a run, which fine-tune the student until its own samples are worth the teacher's scores."""

from dataclasses import replace

from transformers import TrainerState

from ..config.sampling_options import GenerationOptions
from ..rollouts.sampled import SampledRollout
from ..step import Step
from ..terms.divergence import DivergenceTerm
from ..types import LOGITS, WHOLE_LOGITS


def is_cold(options: GenerationOptions, state: TrainerState) -> bool:
    """Whether the coming step belongs to the cold start, which never ends within one rollout's updates."""
    steps = int(round(options.cold_start * state.max_steps, 6))  # As floats, 0.58 * 50 is just below 29.
    return state.global_step < steps - steps % options.num_iterations


def cold_step(step: Step, sampled: SampledRollout) -> Step:
    """The student does not sample, and cross-entropy takes the place of every term that reads its logits.

    The other terms stay, since DDP needs a gradient for their projections in every step.
    """
    cross_entropy = DivergenceTerm(distill_weight=0.0, ce_weight=1.0)
    others = [term for term in step.terms if not term.reads & {LOGITS, WHOLE_LOGITS}]
    return replace(step, rollout=replace(sampled, lmbda=0.0), terms=[cross_entropy, *others])
