"""The losses as the papers write them, in fp64 with autograd."""

import torch


def kl(a, b):
    safe = a > 0
    return (a * (torch.where(safe, a, 1).log() - torch.where(safe, b, 1).log())).sum(-1)


def divergences(student, teacher, divergence="jsd", beta=0.5, skew_alpha=0.1, distill_temperature=1.0):
    """One value a position."""
    vocab = min(student.shape[-1], teacher.shape[-1])
    q, p = ((x[..., :vocab].double() / distill_temperature).softmax(-1) for x in (student, teacher))
    if divergence == "jsd" and beta in (0, 1):
        divergence = "reverse_kl" if beta else "forward_kl"
    mix = beta * p + (1 - beta) * q
    formulas = {
        "jsd": lambda: beta * kl(p, mix) + (1 - beta) * kl(q, mix),
        "forward_kl": lambda: kl(p, q),
        "reverse_kl": lambda: kl(q, p),
        "skew_kl": lambda: kl(p, skew_alpha * p + (1 - skew_alpha) * q),
        "skew_reverse_kl": lambda: kl(q, skew_alpha * q + (1 - skew_alpha) * p),
        "tvd": lambda: (p - q).abs().sum(-1) / 2,
    }
    return formulas[divergence]() * distill_temperature**2


def loss(student, teacher, labels=None, distill_weight=1.0, ce_weight=0.0, **options):
    if labels is not None:
        keep = labels != -100
        student, teacher, labels = student[keep], teacher[keep], labels[keep]
    total = distill_weight * divergences(student, teacher.detach(), **options).mean()
    if ce_weight:
        vocab = min(student.shape[-1], teacher.shape[-1])
        total = total + ce_weight * torch.nn.functional.cross_entropy(student[..., :vocab].double(), labels)
    return total


def causal_loss(student, teacher, batch, **options):
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
    return loss(student(**inputs).logits[:, :-1], teacher(**inputs).logits[:, :-1], batch["labels"][:, 1:], **options)
