"""Chooses how a model's rows are laid out."""

from dataclasses import replace
from functools import partial

from transformers import PreTrainedModel

from ..config.plan import Plan
from ..core._compat import attention_name
from ..data.batching.collator import pad_id
from ..generation.decoding import can_decode
from ..models.fast.row_attention import suits_row_attention, use_row_attention
from ..models.fast.varlen import try_one_call
from ..models.loading.languages import start_token
from ..models.longrope import choose_frequencies_by_row, longrope_threshold
from ..models.tying import without_peft
from ..types import Layout
from ..vision.image_inputs import ImageInputs
from ..vision.layout import VisionLayout
from .checked import CheckedLayout
from .collated import AsCollatedLayout
from .flat import FlatLayout, SharedPrefixLayout
from .padded import PaddedLayout
from .seq2seq import Seq2SeqLayout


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
    threshold, padded = longrope_threshold(model.config), padded_layout(plan, masked)
    layout: Layout
    if threshold is not None and (plan.args.max_length is None or plan.args.max_length > threshold):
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
    # Recurrent layers and ALiBi do not see where one row ends and the next begins.
    if padding_free is False or not can_decode(model):
        return padded
    if suits_row_attention(model.config):
        use_row_attention(without_peft(model))
        try_one_call(model, role, padded.device)
        return SharedPrefixLayout(padded.device, model)
    if padding_free or "flash" in attention_name(model.config.get_text_config()):
        return CheckedLayout(FlatLayout(padded.device), padded, model, role)
    return padded
