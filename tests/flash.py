"""Plain torch functions with flash-attn's signatures, so that transformers' flash path runs without CUDA."""

from itertools import pairwise

import torch
from transformers import modeling_flash_attention_utils as flash


def attention(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """`[batch, length, heads, width]`. As in flash-attn, the last query lines up with the last key."""
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    back = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
    hidden = (causal & (back < 0)) | ((window_size[0] >= 0) & (back > window_size[0]))
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


def variable_length_attention(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
):
    assert cu_seqlens_q.dtype == torch.int32 and max_seqlen_q >= cu_seqlens_q.diff().max()
    options = dropout_p, softmax_scale, causal, window_size, softcap
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    return torch.cat([attention(q[None, a:b], k[None, c:d], v[None, c:d], *options)[0] for (a, b), (c, d) in spans])


def use_reference_kernels(monkeypatch):
    kernels = attention, variable_length_attention, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *args, **kwargs: kernels)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *args: None)


def with_flash(model):
    model.config._attn_implementation = "flash_attention_2"
    return model
