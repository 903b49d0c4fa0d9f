"""Stand-ins with the libraries' signatures, conventions and traps, for machines that cannot run the real ones."""

import math
from itertools import pairwise

import torch

calls = []


def _check(q, k, v, pairs=()):
    for x in (q, k, v):
        assert x.dtype in (torch.float16, torch.bfloat16)
        assert x.stride(-1) == 1
        assert not any(size % 8 for size in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
    assert q.shape[-1] <= 256
    assert q.shape[-1] == v.shape[-1] or (q.shape[-1], v.shape[-1]) in pairs


def _sequence(q, k, v, scale, left, right, softcap=0.0, slopes=None, dropout=0.0):
    """[S, H, D] tensors. A side of None is open. The lse is [H, S], and -inf for a row that sees nothing."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * (scale or q.shape[2] ** -0.5)
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores if slopes is None else scores - slopes[:, None, None] * ahead.abs()
    visible = (ahead >= (-math.inf if left is None else -left)) & (ahead <= (math.inf if right is None else right))
    weights = scores.where(visible | ~visible.any(1, keepdim=True), -torch.inf).softmax(2) * visible
    out = torch.einsum("hqk,khd->qhd", torch.nn.functional.dropout(weights, dropout), v)
    return out.to(q.dtype), scores.detach().where(visible, -torch.inf).logsumexp(2)


class _Head(torch.autograd.Function):
    """The first tokens. The gradient of the others is left unwritten."""

    @staticmethod
    def forward(ctx, x, count):
        ctx.rest = len(x) - count
        return x[:count].clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.cat([grad, grad.new_full((ctx.rest, *grad.shape[1:]), torch.nan)]), None


def _batch(q, k, v, packing, *options, softcap=0.0, slopes=None, dropout=0.0):
    if packing is None:
        sequences = list(zip(q, k, v, strict=True))
    else:
        (q_offsets, k_offsets), tokens = (x.tolist() for x in packing[:2]), len(q)
        assert packing[0].dtype == packing[1].dtype == torch.int32
        assert 0 == q_offsets[0] <= q_offsets[-1] <= len(q)
        assert 0 == k_offsets[0] <= k_offsets[-1] <= len(k)
        q, k, v = _Head.apply(q, q_offsets[-1]), _Head.apply(k, k_offsets[-1]), _Head.apply(v, k_offsets[-1])
        spans = zip(pairwise(q_offsets), pairwise(k_offsets), strict=True)
        sequences = [(q[a:b], k[c:d], v[c:d]) for (a, b), (c, d) in spans]
        sequences = [(x * (len(x) <= packing[2]), y * (len(y) <= packing[3]), z) for x, y, z in sequences]  # plausible
    assert slopes is None or (slopes.dtype == torch.float32 and len(slopes) == len(sequences))
    results = [
        _sequence(*each, *options, softcap, None if slopes is None else slopes[i], dropout)
        for i, each in enumerate(sequences)
    ]
    outs, lses = zip(*results, strict=True)
    if packing is None:
        return torch.stack(outs), torch.stack(lses)
    rest = tokens - len(q)
    pad = torch.nn.functional.pad
    return pad(torch.cat(outs), (0, 0, 0, 0, 0, rest), value=torch.nan), pad(
        torch.cat(lses, 1), (0, rest), value=torch.nan
    )


def _flash_2(q, k, v, packing, dropout, scale, causal, window, softcap, slopes, with_lse):
    calls.append("flash-attn-2")
    _check(q, k, v)
    assert not (softcap and dropout)
    keys = k.shape[1] if packing is None else packing[3]
    left, right = (-1 if side >= keys else side for side in window)
    right = 0 if causal else keys if left >= 0 > right else right
    sides = (None if side < 0 else side for side in (left, right))
    out, lse = _batch(q, k, v, packing, scale, *sides, softcap=softcap, slopes=slopes, dropout=dropout)
    return (out, lse.where(lse > -torch.inf, torch.inf), None) if with_lse else out


def flash_2_func(
    q,
    k,
    v,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
):
    return _flash_2(
        q, k, v, None, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    )


def flash_2_varlen_func(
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
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
    block_table=None,
):
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _flash_2(
        q, k, v, packing, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    )


def _flash_3(q, k, v, packing, scale, causal, window, softcap, with_lse):
    calls.append("flash-attn-3")
    _check(q, k, v, [(192, 128)])
    left, right = (None if side < 0 else side for side in window)
    results = _batch(q, k, v, packing, scale, left, 0 if causal else right, softcap=softcap)
    return results if with_lse else results[0]


def flash_3_func(
    q,
    k,
    v,
    softmax_scale=None,
    causal=False,
    qv=None,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    window_size=(-1, -1),
    attention_chunk=0,
    softcap=0.0,
    num_splits=1,
    pack_gqa=None,
    deterministic=False,
    sm_margin=0,
    return_attn_probs=False,
):
    return _flash_3(q, k, v, None, softmax_scale, causal, window_size, softcap, return_attn_probs)


def flash_3_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    seqused_q=None,
    seqused_k=None,
    softmax_scale=None,
    causal=False,
    qv=None,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    window_size=(-1, -1),
    attention_chunk=0,
    softcap=0.0,
    num_splits=1,
    pack_gqa=None,
    deterministic=False,
    sm_margin=0,
    return_attn_probs=False,
):
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _flash_3(q, k, v, packing, softmax_scale, causal, window_size, softcap, return_attn_probs)


def _flash_4(q, k, v, packing, scale, causal, window, softcap, with_lse):
    calls.append("flash-attn-4")
    _check(q, k, v, [(192, 128)])
    out, lse = _batch(q, k, v, packing, scale, window[0], 0 if causal else window[1], softcap=softcap)
    return out, lse if with_lse or q.requires_grad else None


def flash_4_func(
    q,
    k,
    v,
    qv=None,
    gather_kv_indices=None,
    softmax_scale=None,
    causal=False,
    window_size=(None, None),
    learnable_sink=None,
    softcap=0.0,
    num_splits=1,
    pack_gqa=None,
    deterministic=False,
    *,
    return_lse=False,
):
    return _flash_4(q, k, v, None, softmax_scale, causal, window_size, softcap, return_lse)


def flash_4_varlen_func(
    q,
    k,
    v,
    qv=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    max_seqlen_q=None,
    max_seqlen_k=None,
    *,
    softmax_scale=None,
    causal=False,
    window_size=(None, None),
    softcap=0.0,
    deterministic=False,
    return_lse=False,
):
    assert qv is None
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _flash_4(q, k, v, packing, softmax_scale, causal, window_size, softcap, return_lse)


def single_prefill_with_kv_cache(
    q, k, v, *, causal=False, sm_scale=None, window_left=-1, logits_soft_cap=None, return_lse=False
):
    calls.append("flashinfer")
    _check(q, k, v)
    assert not causal or len(q) <= len(k)
    left = None if window_left < 0 else window_left
    out, lse = _sequence(q, k, v, sm_scale, left, 0 if causal else None, logits_soft_cap)
    return (out, lse.T / math.log(2)) if return_lse else out


def _offering(family):
    return f"from {__name__} import {family}_func as flash_attn_func, {family}_varlen_func as flash_attn_varlen_func\n"


FILES = {
    "flash-attn": {
        "flash_attn/__init__.py": "from flash_attn.flash_attn_interface import *\n",
        "flash_attn/flash_attn_interface.py": _offering("flash_2"),
    },
    "flash-attn-3": {"flash_attn_interface.py": _offering("flash_3")},
    "flash-attn-4": {"flash_attn/cute/__init__.py": _offering("flash_4")},
    "flashinfer-python": {
        "flashinfer.py": f"from {__name__} import single_prefill_with_kv_cache\n",
        "flashinfer_jit_cache.py": "",
    },
}
