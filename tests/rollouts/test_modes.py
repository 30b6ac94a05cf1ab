"""`distillation_mode`."""

import pytest
import torch
from torch.testing import assert_close

from gkd_plus.layouts.padded import PaddedLayout
from gkd_plus.losses.single_pass import Projection
from gkd_plus.losses.top_k import TopK
from gkd_plus.terms.sampled_tokens import SampledTokensTerm
from gkd_plus.types import SAMPLING_LOG_PROBS, Row, Scores
from tests import reference, tiny
from tests.server import serving
from tests.tiny import logged, trained

SAMPLED = {"distillation_mode": "sampled_token", "lmbda": 1.0, "beta": 1.0, "temperature": 1.0}


@pytest.mark.parametrize("is_stale", [False, True])
def test_over_all_draws_the_gradient_is_that_of_reverse_kl(is_stale):
    """Also for the samples of an earlier student, through their importance weights."""
    torch.manual_seed(0)
    hidden, head = (torch.randn(n, 4, dtype=torch.float64, requires_grad=True) for n in (1, 7))
    teacher, logits = torch.randn(1, 7, dtype=torch.float64).log_softmax(-1), hidden @ head.T
    sampler = (logits.detach() + is_stale * torch.randn(1, 7)).log_softmax(-1)[0]
    term, mean = SampledTokensTerm(7, distill_weight=1.0, most_weight=None), 0
    for token in range(7):
        row = Row([], [], [0]).completed([token], "student")
        row = row.with_per_token(SAMPLING_LOG_PROBS, [sampler[token].item()]) if is_stale else row
        said = Scores(TopK(torch.tensor([[token]]), teacher[:, [token]], 7))
        loss, _ = term(Scores(Projection(hidden, head)), said, PaddedLayout(hidden.device).pack([row]), 1)
        mean = mean + sampler[token].exp() * loss
    full = reference.divergences(logits, teacher, "reverse_kl").sum()
    for found, expected in zip(*([x, *torch.autograd.grad(x, [hidden, head])] for x in (mean, full)), strict=True):
        assert_close(found, expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("kind", ["pooling", "vllm", "sglang"])
def test_one_number_from_any_server_gives_the_local_teachers_update(zoo, tmp_path, kind):
    local = tiny.gkd(zoo, tmp_path, teacher="tied", **SAMPLED)
    expected = trained(local)
    with serving(zoo / "tied", kind) as server:
        served = tiny.gkd(zoo, tmp_path, teacher="tied", teacher_model_server_url=server.url, **SAMPLED)
        assert_close(trained(served), expected, atol=1e-5, rtol=1e-4)
        assert served.evaluate(tiny.chats(2))["eval_loss"] > 0
    assert not any(body.get("prompt_logprobs") or body.get("top_logprobs_num") for body in server.requests)
    assert logged(served, "divergence") == pytest.approx(logged(local, "loss"), rel=1e-4)
    assert logged(served, "loss") == pytest.approx(logged(served, "divergence"), rel=2e-7)  # The loss is in fp32.


def test_routed_teachers_each_give_their_own_number(zoo, tmp_path):
    rows = [row | {"teacher_id": "ab"[i % 2]} for i, row in enumerate(tiny.chats(4))]
    options = SAMPLED | {"data": rows, "teacher_system_prompt": "a cat"}
    routed = tiny.gkd(zoo, tmp_path, teacher=dict.fromkeys("ab", str(zoo / "teacher")), **options)
    assert_close(trained(routed), trained(tiny.gkd(zoo, tmp_path, **options)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("tail", [True, False])
def test_a_local_teachers_top_k_is_a_servers(zoo, tmp_path, tail):
    options = {"teacher": "tied", "loss_top_k": 5, "loss_add_tail": tail}
    local = tiny.gkd(zoo, tmp_path, distillation_mode="topk_logits", **options)
    with serving(zoo / "tied", "vllm") as server:
        served = tiny.gkd(zoo, tmp_path, teacher_model_server_url=server.url, **options)
        assert_close(trained(local), trained(served), atol=1e-5, rtol=1e-4)
        with pytest.raises(ValueError, match="`full_logits`.*only its top k"):
            tiny.gkd(
                zoo, tmp_path, teacher="tied", teacher_model_server_url=server.url, distillation_mode="full_logits"
            )
    assert logged(local, "teacher_top_k_mass") == pytest.approx(logged(served, "teacher_top_k_mass"), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (SAMPLED | {"beta": 0.5}, "estimates reverse KL"),
        (SAMPLED | {"lmbda": 0.5}, "own samples"),
        (SAMPLED | {"temperature": 0.9}, "`temperature: 1`"),
        (SAMPLED | {"loss_top_k": 4}, "`loss_top_k` has no effect"),
        (SAMPLED | {"align_tokenizers": True}, "whole vocabulary"),
        ({"distillation_mode": "topk_logits", "distill_temperature": 2.0}, "cannot be softened"),
        ({"distillation_mode": "top"}, "Choose one of"),
        ({"distillation_is_clip": 3.0}, "has no effect"),
        ({"top_p": 0.5, "temperature": 0.0}, "`top_p` has no effect"),
        ({"top_p": 0.0}, "`top_p` is 0.0"),
    ],
)
def test_refusals(zoo, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        tiny.gkd(zoo, tmp_path, **options)
