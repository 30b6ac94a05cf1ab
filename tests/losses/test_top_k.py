import pytest
import torch
from torch.testing import assert_close

from gkd_plus.losses.divergences import DIVERGENCES, Divergence
from gkd_plus.losses.rows import Squash
from gkd_plus.losses.single_pass import Projection, single_pass_loss
from gkd_plus.losses.top_k import TopK
from tests import reference


def bucketed(logits, ids, tail):
    top = logits.softmax(-1).gather(1, ids)
    return (torch.cat([top, 1 - top.sum(1, keepdim=True)], 1) if tail else top).log()


def compare(name, student_vocab, teacher_vocab, k, tail, plain):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(n, 5, dtype=torch.float64, requires_grad=True) for n in (9, student_vocab))
    teacher, squash = 2 * torch.randn(9, teacher_vocab, dtype=torch.float64), Squash(1.5, 6.0)
    top = teacher.log_softmax(-1).topk(k)
    targets = TopK(top.indices, top.values, teacher_vocab, tail)
    total, _ = single_pass_loss(Projection(hidden, weight, None, squash), targets, Divergence(name, 0.3), 0.7)
    expected = 0.7 * reference.divergences(*plain(squash(hidden @ weight.T), teacher, top.indices), name, 0.3).sum()
    assert_close(total, expected)
    assert_close(torch.autograd.grad(total, (hidden, weight)), torch.autograd.grad(expected, (hidden, weight)))


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.parametrize(("k", "tail"), [(1, True), (6, True), (6, False)])
def test_it_is_the_divergence_over_the_buckets(name, k, tail):
    compare(name, 30, 30, k, tail, lambda ours, theirs, ids: (bucketed(ours, ids, tail), bucketed(theirs, ids, tail)))


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.parametrize(("ours", "theirs"), [(30, 30), (24, 30), (30, 24)])
def test_with_the_whole_vocabulary_it_is_the_full_loss(name, ours, theirs):
    compare(name, ours, theirs, theirs, True, lambda ours, theirs, ids: (ours, theirs))


def test_a_teacher_that_is_sure_gives_a_finite_reverse_kl():
    sure = TopK(torch.tensor([[3]]), torch.zeros(1, 1), 8)
    assert single_pass_loss(Projection(torch.zeros(1, 8)), sure, Divergence("reverse_kl"))[0].isfinite()


def test_without_a_tail_a_position_whose_ids_the_student_lacks_has_no_loss():
    logits, beyond = torch.randn(1, 8, requires_grad=True), TopK(torch.tensor([[8, 9]]), -torch.ones(1, 2), 10, False)
    total, _ = single_pass_loss(Projection(logits), beyond, Divergence())
    assert total == 0 and not torch.autograd.grad(total, logits)[0].any()
