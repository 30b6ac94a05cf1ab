import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from gkd_plus import AlignmentCollator
from gkd_plus.data.batching.grouping import group_by_length
from gkd_plus.layouts.flat import SharedPrefixLayout
from gkd_plus.layouts.padded import PaddedLayout
from gkd_plus.models.fast.row_attention import MODEL_TYPES, suits_row_attention, use_row_attention
from gkd_plus.types import Row
from tests import flash, reference, tiny

CPU = torch.device("cpu")


def logits_and_gradients(model, packed):
    logits = packed.places["layers"].select(model(**packed.inputs, use_cache=False).logits)
    return logits, torch.autograd.grad(logits.square().sum() / 1000, list(model.parameters()))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_flat_batch_has_the_padded_batchs_logits_and_gradients(kind, checkpointing):
    model = tiny.model(kind, sliding_window=None).double().train()
    if checkpointing:
        model.activation_checkpointing_enable()
    assert suits_row_attention(model.config)
    rows = AlignmentCollator(tiny.tokenizer()).rows(list(tiny.chats(4)))
    expected = logits_and_gradients(model, PaddedLayout(CPU, pad_to_multiple_of=8).pack(rows))
    use_row_attention(model)
    flat = SharedPrefixLayout(CPU).pack(rows)
    assert_close(logits_and_gradients(model, flat), expected, rtol=1e-5, atol=1e-6)
    # The shared opening is stored once.
    assert flat.inputs["input_ids"].numel() <= sum(len(row.input_ids) for row in rows) - 3 * 3


TOKENS = st.lists(st.tuples(st.integers(5, 6), st.booleans()), min_size=1, max_size=7)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(TOKENS, min_size=1, max_size=4))
def test_any_rows_get_the_logits_and_labels_that_they_have_alone(drawn):
    rows = [Row([token for token, _ in row], [token if on else -100 for token, on in row]) for row in drawn]
    model = tiny.model(layers=1)
    alone = [model(torch.tensor([row.input_ids])).logits[0, i - 1] for row in rows for i in row.supervised]
    use_row_attention(model)
    for layout in (PaddedLayout(CPU), SharedPrefixLayout(CPU)):
        packed = layout.pack(rows)
        assert_close(list(logits_and_gradients(model, packed)[0]), alone)
        targets = [(index, token) for index, row in enumerate(drawn) for token, on in row[1:] if on]
        assert list(zip(packed.owners.tolist(), packed.labels.tolist(), strict=True)) == targets


def test_row_attention_gives_one_gradient_on_several_threads():
    model = tiny.model(width=128, layers=1).train()
    use_row_attention(model)
    opening = list(range(5, 45))
    rows = [Row([*opening, *range(50, 50 + n)], [-100] * 41 + list(range(51, 50 + n))) for n in (90, 3, 40, 7, 64, 20)]
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        first, *rest = (logits_and_gradients(model, SharedPrefixLayout(CPU).pack(rows)) for _ in range(20))
    finally:
        torch.set_num_threads(threads)
    assert_close(rest, [first] * len(rest), rtol=0, atol=0)


def test_any_other_call_gets_plain_attention_and_its_mask():
    model = tiny.model()
    inputs = {
        "input_ids": torch.tensor([[0, 0, 5, 6], [5, 6, 7, 8]]),
        "attention_mask": torch.tensor([[0, 0, 1, 1], [1] * 4]),
    }
    expected = model(**inputs).logits
    use_row_attention(model)
    assert_close(model(**inputs).logits, expected, rtol=0, atol=0)


def test_a_model_that_mixes_up_flat_rows_is_padded(zoo, tmp_path, caplog):
    student = tiny.model("roberta", is_decoder=True, hidden_dropout_prob=0.0)  # Its positions do not start at 0.
    extra = {"processing_class": tiny.tokenizer()}
    trainer = tiny.gkd(zoo, tmp_path, student, trainer=extra, padding_free=True)
    batch = trainer.data_collator(list(tiny.chats(4)))
    expected = reference.causal_loss(student, trainer.teacher_model, batch)
    assert_close(trainer.compute_loss(student, batch), expected.float())
    assert "its rows are padded instead" in caplog.text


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
    assert not suits_row_attention(tiny.model("mistral", sliding_window=4).config)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=20), st.data())
def test_length_groups_keep_every_row_and_never_raise_the_peak(lengths, data):
    count = data.draw(st.integers(1, len(lengths)))
    groups = group_by_length([Row([1] * n, [1] * n) for n in lengths], count)
    sizes = [[len(row.input_ids) for row in group] for group in groups]
    assert len(sizes) == count and all(sizes) and sorted(sum(sizes, [])) == sorted(lengths)
    assert max(len(group) * max(group) for group in sizes) <= -(-len(lengths) // count) * max(lengths)
