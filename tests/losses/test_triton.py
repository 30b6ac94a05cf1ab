"""The kernel runs on the GPU where there is one, and in Triton's interpreter otherwise."""

import math
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from gkd_plus import fused_divergence_loss
from gkd_plus.losses.divergences import DIVERGENCES, Divergence
from gkd_plus.losses.kernel_choice import checked_kernel
from gkd_plus.losses.rows import Logits, RowLoss, Squash, torch_rows
from tests import reference

kernel = pytest.importorskip("gkd_plus.losses.triton_rows")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes both sides of a `where`.


@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize(("heat", "squash", "ce"), [(1.0, Squash(), 0.0), (2.0, Squash(0.5, 4.0), 0.3)])
def test_kernel_matches_fp64(divergence, heat, squash, ce):
    torch.manual_seed(0)
    student, teacher = 3 * torch.randn(2, 3, 4500, device=DEVICE)
    teacher[0] = student[0] + 0.1 * teacher[0]
    if squash.softcap is None:
        student[1, :4200] = teacher[1, :4200] = -math.inf
    labels = torch.tensor([0, student[1].argmax(), 4499], device=DEVICE)
    leaf = student.double().requires_grad_()
    options = {"divergence": divergence, "beta": 0.3, "distill_temperature": heat}
    (3 * reference.loss(squash(leaf), squash(teacher.double()), labels, 0.7, ce, **options)).backward()

    loss = RowLoss(Divergence(divergence, 0.3, temperature=heat), 0.7, squash, 1.0)
    targets = (labels, torch.full((3,), ce, device=DEVICE)) if ce else (None, None)
    expected = torch_rows(loss, student.clone(), Logits(teacher, squash), *targets)
    expected[:, 0] = reference.divergences(squash(student), squash(teacher), **options)
    assert_close(kernel.triton_rows(loss, student, Logits(teacher, squash), *targets), expected, rtol=1e-4, atol=1e-5)
    assert_close(student, leaf.grad.float(), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_kernel_does_not_hide_nan(divergence):
    student, teacher = torch.randn(2, 2, 40, device=DEVICE)
    student[0, 3] = teacher[1, 5] = math.nan
    assert kernel.triton_rows(RowLoss(Divergence(divergence)), student, Logits(teacher), None, None)[:, 0].isnan().all()


def test_first_use_check_accepts_the_kernel_and_refuses_a_wrong_one(monkeypatch):
    check, arguments = (
        checked_kernel.__wrapped__,
        (RowLoss(gradient_scale=256.0), DEVICE, torch.half, torch.half, True, Squash()),
    )
    assert check(*arguments) is kernel.triton_rows
    monkeypatch.setattr(kernel, "triton_rows", lambda *args: torch_rows(*args) * 1.01)
    with pytest.warns(UserWarning, match="torch path"):
        assert check(*arguments) is torch_rows


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from gkd_plus.losses.divergences import DIVERGENCES
from gkd_plus.losses.triton_rows import row_kernel

for arch in (80, 90):
    for index, kind in enumerate(DIVERGENCES):
        dtype, extras = ("*bf16", "*fp16", "*fp32")[index % 3], index % 2 == 0
        types = [dtype, dtype, "*i64", "*fp32", "*fp32", "i32"] + 6 * ["fp32"] + 6 * ["constexpr"]
        constants = dict(KIND=kind, STUDENT_CAP=30.0 * extras, TEACHER_CAP=0.0, CE=extras, GRADIENT=True, BLOCK=4096)
        source = triton.compiler.ASTSource(row_kernel, dict(zip(row_kernel.arg_names, types)), constants)
        built = triton.compile(source, target=GPUTarget("cuda", arch, 32), options={"num_warps": 16})
        print(len(built.asm["cubin"]))
"""


def test_kernel_compiles_for_ampere_and_hopper():
    env = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [int(size) > 0 for size in done.stdout.split()] == [True] * 12


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error:The Triton loss kernel")
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_fused_loss_on_a_gpu(divergence):
    hidden, weight, *teacher = (torch.randn(size, 16, device="cuda") / 2 for size in (3000, 60000, 3000, 60128))
    student = [hidden.requires_grad_(), weight.requires_grad_()]
    actual = fused_divergence_loss(*student, *teacher, divergence=divergence)
    expected = reference.loss(hidden @ weight.T, teacher[0] @ teacher[1].T, divergence=divergence)
    assert_close(actual, expected.float(), rtol=1e-4, atol=0)
    assert_close(torch.autograd.grad(actual, student), torch.autograd.grad(expected, student), rtol=1e-3, atol=1e-7)
