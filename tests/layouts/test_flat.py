import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from gkd_plus import AlignmentCollator
from gkd_plus.data.batching.grouping import group_by_length
from gkd_plus.layouts.choice import causal_layout
from gkd_plus.layouts.padded import PaddedLayout
from gkd_plus.types import Row
from tests import architectures, flash, reference, tiny

CPU = torch.device("cpu")


def logits_and_gradients(model, packed):
    logits = packed.places["layers"].select(model(**packed.inputs, use_cache=False).logits)
    return logits, torch.autograd.grad(logits.square().sum() / 1000, list(model.parameters()))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", tiny.DENSE)
def test_flat_batch_has_the_padded_batchs_logits_and_gradients(kind, checkpointing):
    model = tiny.model(kind, sliding_window=None).double().train()
    if checkpointing:
        model.activation_checkpointing_enable()
    rows = AlignmentCollator(tiny.tokenizer()).rows(list(tiny.chats(4)))
    expected = logits_and_gradients(model, PaddedLayout(CPU, pad_to_multiple_of=8).pack(rows))
    flat = tiny.flat(model).pack(rows)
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
    for layout in (PaddedLayout(CPU), tiny.flat(model)):
        packed = layout.pack(rows)
        assert_close(list(logits_and_gradients(model, packed)[0]), alone)
        targets = [(index, token) for index, row in enumerate(drawn) for token, on in row[1:] if on]
        assert list(zip(packed.owners.tolist(), packed.labels.tolist(), strict=True)) == targets


def test_row_attention_gives_one_gradient_on_several_threads():
    model = tiny.model(width=128, layers=1).train()
    opening = list(range(5, 45))
    rows = [Row([*opening, *range(50, 50 + n)], [-100] * 41 + list(range(51, 50 + n))) for n in (90, 3, 40, 7, 64, 20)]
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        first, *rest = (logits_and_gradients(model, tiny.flat(model).pack(rows)) for _ in range(20))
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
    tiny.flat(model)
    assert_close(model(**inputs).logits, expected, rtol=0, atol=0)


def test_a_model_that_mixes_up_flat_rows_is_padded(zoo, tmp_path, caplog):
    student = architectures.build("AutoModelForCausalLM/jamba")  # Its layers do not tell their recurrence of the rows.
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


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("window", [None, 1, 3, 4, 9])
def test_a_row_that_attends_in_blocks_has_the_logits_that_it_has_alone(attention, window, monkeypatch):
    monkeypatch.setattr("gkd_plus.models.fast.row_attention._QUERIES_AT_ONCE", 4)
    model = tiny.model("mistral", sliding_window=window, attn_implementation=attention).double()
    rows = AlignmentCollator(tiny.tokenizer()).rows(list(tiny.chats(3)))
    expected = logits_and_gradients(model, PaddedLayout(CPU).pack(rows))
    assert_close(logits_and_gradients(model, tiny.flat(model).pack(rows)), expected, rtol=1e-5, atol=1e-6)


def test_attention_that_is_changed_after_the_probe_is_an_error():
    model = tiny.model()
    layout = tiny.flat(model)
    model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match="attention was changed"):
        layout.pack([Row([5, 6], [5, 6])])
    assert tiny.flat(model).pack([Row([5, 6], [5, 6])]).labels.tolist() == [6]


def test_a_long_row_pads_no_short_one_in_a_recurrence():
    model, shapes = architectures.build("AutoModelForCausalLM/lfm2"), []
    packed = tiny.flat(model).pack([Row([5 + n] * n, [5] * n) for n in (9, 200, 10, 8)])
    model.model.layers[0].conv.in_proj.register_forward_hook(lambda _, args, out: shapes.append(out.shape[:2]))
    model(**packed.inputs, use_cache=False)
    assert shapes == [(1, 200), (3, 10)]


def test_the_probe_finds_a_leak_that_16_bits_would_blur():
    model = tiny.model().bfloat16()
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: out + 1e-4 * out.cumsum(1))
    assert causal_layout(model, "student", True, PaddedLayout(CPU)).probe() == "one row's tokens reach the next"
    assert str(model.config._attn_implementation) == "sdpa"


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=20), st.data())
def test_length_groups_keep_every_row_and_never_raise_the_peak(lengths, data):
    count = data.draw(st.integers(1, len(lengths)))
    groups = group_by_length([Row([1] * n, [1] * n) for n in lengths], count)
    sizes = [[len(row.input_ids) for row in group] for group in groups]
    assert len(sizes) == count and all(sizes) and sorted(sum(sizes, [])) == sorted(lengths)
    assert max(len(group) * max(group) for group in sizes) <= -(-len(lengths) // count) * max(lengths)
