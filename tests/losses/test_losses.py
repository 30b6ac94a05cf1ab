import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from gkd_plus import divergence_loss, fused_divergence_loss
from gkd_plus.losses import products, rows, single_pass
from gkd_plus.losses.divergences import DIVERGENCES, Divergence
from gkd_plus.losses.features import attention_distance, hidden_distance, layer_pairs
from tests import reference

each_divergence = pytest.mark.parametrize("divergence", DIVERGENCES)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(single_pass, "_CPU_BLOCK_BYTES", 4000)
    monkeypatch.setattr(rows, "_CPU_ELEMENTS", 150)
    monkeypatch.setattr(products, "_TILE", 32)


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    divergence=st.sampled_from(DIVERGENCES),
    beta=st.sampled_from([0.0, 0.1, 0.5, 0.9, 1.0]),
    heat=st.sampled_from([0.5, 1.0, 2.0]),
    weights=st.sampled_from([(1.0, 0.0), (0.3, 0.7), (0.0, 1.0)]),
    vocabs=st.sampled_from([(50, 50), (50, 61), (57, 50)]),
    scale=st.sampled_from([1.0, 0.25]),
    cap=st.sampled_from([None, 3.0]),
    length=st.integers(1, 17),
)
def test_fused_value_and_gradients_match_fp64(divergence, beta, heat, weights, vocabs, scale, cap, length):
    torch.manual_seed(length)
    student = [torch.randn(size, requires_grad=True) for size in ((2, length, 6), (vocabs[0], 6), (vocabs[0],))]
    teacher = [torch.randn(size) for size in ((2, length, 9), (vocabs[1], 9), (vocabs[1],))]
    labels = torch.randint(50, (2, length)).masked_fill(torch.rand(2, length) < 0.3, -100)
    labels[0, 0] = 3
    options = {"divergence": divergence, "beta": beta, "distill_temperature": heat}
    options |= {"distill_weight": weights[0], "ce_weight": weights[1]}

    def logits(hidden, weight, bias):
        raw = (hidden.double() @ weight.double().T + bias) * scale
        return torch.tanh(raw / cap) * cap if cap else raw

    heads = {"student_bias": student[2], "teacher_bias": teacher[2], "student_scale": scale, "teacher_scale": scale}
    heads |= {"student_softcap": cap, "teacher_softcap": cap}
    expected = reference.loss(logits(*student), logits(*teacher), labels, **options)
    expected_grads = torch.autograd.grad(3 * expected, student)
    for actual in (
        fused_divergence_loss(*student[:2], *teacher[:2], labels, **heads, **options),
        divergence_loss(logits(*student).float(), logits(*teacher).float(), labels, **options),
    ):
        assert_close(actual.double(), expected, rtol=1e-5, atol=1e-6)
        assert_close(torch.autograd.grad(3 * actual, student), expected_grads, rtol=1e-4, atol=1e-5)


@each_divergence
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nearly_equal_models(divergence, dtype):
    teacher = 4 * torch.randn(8, 20000)
    student, teacher = (teacher + 0.05 * torch.randn_like(teacher)).to(dtype), teacher.to(dtype)
    expected = reference.loss(student, teacher, divergence=divergence)
    assert_close(divergence_loss(student, teacher, divergence=divergence).double(), expected, rtol=5e-3, atol=0)
    assert 0 <= divergence_loss(teacher, teacher, divergence=divergence) < 1e-6


@each_divergence
@pytest.mark.parametrize("sides", ["teacher", "student", "both"])
def test_minus_infinity_is_finite_exactly_where_the_divergence_is(divergence, sides):
    student, teacher = torch.randn(2, 5, 30)
    for name, logits in (("student", student), ("teacher", teacher)):
        if sides in (name, "both"):
            logits[:, :7] = -math.inf
    student.requires_grad_()
    actual = divergence_loss(student, teacher, divergence=divergence)
    if (divergence, sides) in (("reverse_kl", "teacher"), ("forward_kl", "student")):
        assert actual == math.inf
        return
    expected = reference.loss(student, teacher, divergence=divergence)
    assert_close(actual.double(), expected, rtol=1e-5, atol=1e-6)
    assert_close(torch.autograd.grad(actual, student), torch.autograd.grad(expected, student))


@each_divergence
@pytest.mark.parametrize("side", [0, 1])
def test_nan_is_not_hidden(divergence, side):
    logits = torch.randn(2, 5, 30)
    logits[side, 2, 11] = math.nan
    assert divergence_loss(*logits, divergence=divergence).isnan()


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 65536.0), (torch.bfloat16, 1.0)])
def test_autocast_and_loss_scaling_keep_small_gradients(dtype, scale):
    # Quarters are exact in both dtypes, so the reference sees the same logits.
    hidden, weight = (torch.randint(-2, 3, size).div(4).requires_grad_() for size in ((16, 8), (30000, 8)))
    teacher = hidden.detach(), weight.detach() + torch.randint(-1, 2, weight.shape) / 4
    with torch.autocast("cpu", dtype):
        actual = fused_divergence_loss(hidden, weight, *teacher, num_items_in_batch=16000)
    expected = reference.loss(hidden @ weight.T, teacher[0] @ teacher[1].T) / 1000
    assert actual.dtype == torch.float32
    grads = torch.autograd.grad(actual * scale, [hidden, weight])
    for got, want in zip(grads, torch.autograd.grad(expected, [hidden, weight]), strict=True):
        assert (got / scale - want).norm() < 0.01 * want.norm()


def test_no_supervised_token_gives_zero_with_a_gradient():
    hidden, weight = torch.randn(2, 3, 4, requires_grad=True), torch.randn(9, 4, requires_grad=True)
    loss = fused_divergence_loss(hidden, weight, hidden, weight, torch.full((2, 3), -100), ce_weight=1)
    loss.backward()
    assert loss == 0 and not hidden.grad.any() and not weight.grad.any()


def test_different_lengths_need_masks():
    student, teacher = torch.randn(2, 6, 9), torch.randn(2, 7, 9)
    with pytest.raises(ValueError, match="teacher_mask"):
        divergence_loss(student, teacher)
    mask, teacher_mask = torch.arange(6).expand(2, 6) >= 2, torch.arange(7).expand(2, 7) >= 3
    actual = divergence_loss(student, teacher, mask=mask, teacher_mask=teacher_mask)
    assert_close(actual, divergence_loss(student[:, 2:], teacher[:, 3:]))
    with pytest.raises(ValueError, match="same number"):
        divergence_loss(student, teacher, mask=mask, teacher_mask=~teacher_mask)


@pytest.mark.parametrize(
    "bad", [{"divergence": "kl"}, {"beta": 2}, {"distill_temperature": 0}, {"skew_alpha": 1}, {"ce_weight": 1}]
)
def test_bad_options_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        divergence_loss(torch.randn(2, 3), torch.randn(2, 3), **bad)


def test_token_statistics():
    student, teacher = torch.randn(2, 40, 4)
    labels = torch.randint(4, (40,))
    sides = single_pass.Projection(student), single_pass.Projection(teacher)
    _, stats = single_pass.single_pass_loss(*sides, Divergence(temperature=2), 1, labels, torch.ones(40))
    assert_close(stats[:, 0], reference.divergences(student, teacher, distill_temperature=2).float())
    assert_close(stats[:, 1], torch.nn.functional.cross_entropy(student, labels, reduction="none"))
    assert_close(stats[:, 2], torch.distributions.Categorical(logits=student).entropy())
    assert_close(stats[:, 3].bool(), student.argmax(-1) == teacher.argmax(-1))
    likeliest = torch.where(torch.arange(40) % 3 == 0, student.argmax(-1), labels)
    _, stats = single_pass.single_pass_loss(*sides, Divergence(), 1, likeliest, torch.zeros(40))
    assert_close(stats[:, 4].bool(), student.argmax(-1) == likeliest)


def test_feature_losses():
    x = torch.randn(3, 8)
    assert_close(hidden_distance(x, x + 2), torch.full((3,), 4.0))
    assert_close(hidden_distance(x, -x, "cosine"), torch.full((3,), 2.0))
    assert hidden_distance(x, 5 * x + 1, normalize=True).max() < 1e-6
    maps = torch.zeros(1, 2, 3, 3), torch.ones(1, 4, 3, 3).index_fill(3, torch.tensor(2), 9)
    assert attention_distance(*maps, torch.tensor([[1, 1, 0]])) == 1
    assert layer_pairs(2, 6) == [(0, 2), (1, 5)]
    assert layer_pairs(2, 6, {"1": 4}) == [(1, 4)]
    with pytest.raises(ValueError, match="teacher 0 to 5"):
        layer_pairs(2, 6, [0, 6])
