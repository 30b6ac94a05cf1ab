"""Chooses how a model's rows are laid out."""

from dataclasses import replace
from functools import partial

from transformers import PreTrainedModel

from ..config.plan import Plan
from ..core.distributed import neighbours, world_size
from ..data.batching.collator import pad_id
from ..models.fast.end_to_end import obstacle_to_probing, obstacle_to_rows, probe_of
from ..models.fast.row_attention import base_attention
from ..models.fast.ulysses import Ulysses
from ..models.layers import is_hybrid
from ..models.loading.languages import start_token
from ..models.longrope import choose_frequencies_by_row, is_past_longrope
from ..models.tying import without_peft
from ..types import Layout
from ..vision.image_inputs import ImageInputs
from ..vision.layout import VisionLayout
from .checked import CheckedLayout, difference
from .collated import AsCollatedLayout
from .flat import FlatLayout, SharedPrefixLayout
from .padded import PaddedLayout
from .seq2seq import Seq2SeqLayout
from .split import SplitLayout


def choose_layout(
    plan: Plan, model: PreTrainedModel, role: str, masked: bool = False, image_inputs: ImageInputs | None = None
) -> Layout:
    """Padding-free where attention skips the other rows at no cost, or where the user asks for it.

    With `masked`, padding comes with an attention mask.
    """
    if model.config.is_encoder_decoder:
        return Seq2SeqLayout(plan.args.device, pad_id(plan.student.tokenizer), start_token(model))
    if image_inputs is not None:
        return VisionLayout(padded_layout(plan, masked), image_inputs, without_peft(model))
    padded = padded_layout(plan, masked)
    layout: Layout
    ranks = plan.args.sequence_parallel_size
    if ranks > 1 and world_size() % ranks == 0:  # A command that does not train may have fewer.
        probed, ulysses = probe_of(model, role, padded.device), Ulysses(neighbours(ranks))
        layout = SplitLayout(probed, shares=not masked, ulysses=ulysses, gathers=role == "teacher")
    elif is_past_longrope(model.config, plan.args.max_length):
        choose_frequencies_by_row(model)
        layout = replace(padded, with_mask=True, with_positions=True)
    else:
        layout = causal_layout(model, role, plan.args.padding_free, padded)
    unless_collated = partial(AsCollatedLayout, model=without_peft(model), device=plan.args.device)
    if isinstance(layout, CheckedLayout):  # All ranks make its check together, whatever their first batches hold.
        return replace(layout, fast=unless_collated(layout.fast), plain=unless_collated(layout.plain))
    return unless_collated(layout)


def padded_layout(plan: Plan, masked: bool) -> PaddedLayout:
    return PaddedLayout(plan.args.device, plan.batches.pad_id, plan.batches.pad_to_multiple_of, masked)


def causal_layout(model: PreTrainedModel, role: str, padding_free: bool, padded: PaddedLayout) -> Layout:
    if padding_free is False:
        return padded
    if obstacle_to_probing(model) is None:
        probed = probe_of(model, role, padded.device)
        # What needs a mask, such as a balancing loss, counts every row's own tokens.
        fast = SharedPrefixLayout(probed, shares=not padded.with_mask)
        return CheckedLayout(fast, padded, probed.obstacle, role)
    # Recurrent layers do not see where one row ends and the next begins.
    finds_rows = obstacle_to_rows(model) is None and not is_hybrid(model.config)
    if finds_rows and (padding_free or "flash" in base_attention(model.config)):
        flat = FlatLayout(padded.device)
        return CheckedLayout(flat, padded, partial(difference, model, flat, padded), role)
    return padded
