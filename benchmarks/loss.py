"""Forward and backward of the JSD loss with a frozen head, beside TRL, Liger and the bare matrix products."""

import argparse
from collections.abc import Callable

import torch
from harness import CUDA, DEVICE, check_agreement, measured, medians, report, save
from limit import best_rate
from torch import Tensor

CASES = ["products", "gkd_plus", "gkd_plus_10x", "liger", "trl_gkd", "trl_chunked"]
STUDENT, TEACHER = 896, 1536  # Widths.


def loss_function(case: str, chunk: int) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    if case == "trl_gkd":
        from trl.experimental.gkd import GKDTrainer

        return lambda h, w, th, tw: GKDTrainer.generalized_jsd_loss(h @ w.T, th @ tw.T)
    if case == "trl_chunked":
        from trl.trainer.distillation_trainer import _chunked_divergence_loss

        return lambda h, w, th, tw: _chunked_divergence_loss(h, th, w, tw, h.new_ones(len(h)), beta=0.5)[0]
    if case == "liger":
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        liger = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, chunk_size=chunk, compiled=True)
        return lambda h, w, th, tw: liger(h, w, th, tw, h.new_zeros(len(h), dtype=torch.long))
    from gkd_plus import fused_divergence_loss

    return fused_divergence_loss


def run_case(args: argparse.Namespace) -> None:
    if args.case == "products":  # Both heads' logits, and the gradient of the student's hidden states.
        return report({"seconds": 2 * args.tokens * args.vocab * (STUDENT + TEACHER + STUDENT) / best_rate()})
    torch.manual_seed(0)
    dtype = torch.bfloat16 if CUDA else torch.float32
    shapes = [(args.tokens, STUDENT), (args.vocab, STUDENT), (args.tokens, TEACHER), (args.vocab, TEACHER)]
    h, w, th, tw = (torch.randn(shape, device=DEVICE).mul_(shape[1] ** -0.25).to(dtype) for shape in shapes)
    function = loss_function(args.case, args.liger_chunk)
    warm = args.tokens if CUDA else 2 * args.liger_chunk if args.case == "liger" else 8  # Compilation is not timed.
    function(h[:warm].clone().requires_grad_(), w, th[:warm], tw).backward()
    if args.case.endswith("_10x"):
        h, th = h.repeat(10, 1), th.repeat(10, 1)
    with measured() as result:
        loss = function(h.requires_grad_(), w, th, tw)
        loss.backward()
    report(result | {"loss": loss.item()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--vocab", type=int, default=151936)
    parser.add_argument("--liger_chunk", type=int, default=1024 if CUDA else 256)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    parser.add_argument("--case", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        run_case(args)
    else:
        results = medians(args.cases, args.repeats)
        check_agreement({case: r["loss"] for case, r in results.items() if "loss" in r}, 5e-2 if CUDA else 1e-4)
        save("loss", results)
