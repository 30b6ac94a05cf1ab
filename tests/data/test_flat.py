import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from gkd_plus import AlignmentCollator
from gkd_plus.data.flat import MODEL_TYPES, takes_row_index
from gkd_plus.data.layouts import CausalLayout, Row
from gkd_plus.trainers.window import group_by_length
from tests import flash, reference, tiny


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_flat_batch_has_the_padded_batchs_logits_and_gradients(kind, checkpointing):
    model = tiny.model(kind, sliding_window=None).double().train()
    if checkpointing:
        model.activation_checkpointing_enable()
    assert takes_row_index(model.config)
    batch = AlignmentCollator(tiny.tokenizer(), pad_to_multiple_of=8)(list(tiny.chats(4)))
    results = []
    for flat in (False, True):
        inputs, targets = CausalLayout(0, padding_free=flat, row_index=flat).model_inputs(batch)
        logits = model(**inputs, use_cache=False).logits[targets != -100]
        results.append((logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))))
    assert_close(*results, rtol=1e-5, atol=1e-6)
    assert inputs["input_ids"].numel() <= batch["attention_mask"].sum() - 3 * 3  # The shared opening is stored once.


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {}), ("gpt_bigcode", {}), ("persimmon", {}), ("gpt2", {}), ("gemma2", {"sliding_window": 4})],
)
def test_under_flash_attention_each_row_is_scored_as_if_alone(zoo, tmp_path, monkeypatch, kind, options):
    flash.use_reference_kernels(monkeypatch)
    student, teacher = (tiny.model(kind, seed, attn_implementation="eager", **options) for seed in (0, 1))
    batch = AlignmentCollator(tiny.tokenizer())(list(tiny.chats(4)))
    expected = reference.causal_loss(student, teacher, batch)
    models = flash.with_flash(student), flash.with_flash(teacher)
    trainer = tiny.gkd(zoo, tmp_path, *models, trainer={"processing_class": tiny.tokenizer()})
    shapes = []
    student.get_input_embeddings().register_forward_hook(lambda _, args, out: shapes.append(args[0].shape))
    assert_close(trainer.compute_loss(student, batch), expected.float())
    assert shapes[-1] == (1, batch["attention_mask"].sum())


def test_a_sliding_window_is_not_flattened():
    assert not takes_row_index(tiny.model("mistral", sliding_window=4).config)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=20), st.data())
def test_length_groups_keep_every_row_and_never_raise_the_peak(lengths, data):
    count = data.draw(st.integers(1, len(lengths)))
    groups = group_by_length([Row([1] * n, [1] * n) for n in lengths], count)
    sizes = [[len(row.input_ids) for row in group] for group in groups]
    assert len(sizes) == count and all(sizes) and sorted(sum(sizes, [])) == sorted(lengths)
    assert max(len(group) * max(group) for group in sizes) <= -(-len(lengths) // count) * max(lengths)
