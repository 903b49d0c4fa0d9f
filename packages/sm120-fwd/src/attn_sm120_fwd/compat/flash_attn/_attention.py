"""The functions for dense and packed tokens."""

import operator
from typing import Any

import torch
from torch import Tensor

from attn_core import Sequences
from attn_core.plugin import checks
from attn_core.plugin.stand_ins import UnimplementedError, beside, or_theirs
from attn_sm120_fwd.compat import _bounds, _repeatable

Window = tuple[int, int] | Tensor


def window_of(window_size: Window) -> tuple[int, int]:
    try:
        left, right = (side if checks.is_int(side) else operator.index(side) for side in window_size)
    except (TypeError, ValueError):
        raise ValueError(f"window_size is {window_size!r}; it takes two ints, each negative for an open side") from None
    return max(left, -1), max(right, -1)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    with_lse: bool,
    sequences: Sequences | None = None,
    dropout: float = 0.0,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if with_lse and dropout:
        raise UnimplementedError(
            f"return_attn_probs is True with a dropout_p of {dropout}; it takes False then, as none are kept"
        )
    result = _repeatable.attention(
        q,
        k,
        v,
        scale=scale,
        causal=bool(causal),
        window=window_of(window_size),
        softcap=softcap or None,
        alibi_slopes=alibi_slopes,
        sequences=sequences,
        dropout=dropout,
        deterministic=deterministic,
        return_lse=with_lse,
    )
    if not with_lse:
        return result, None
    out, lse = result
    return out, lse.where(lse != -torch.inf, torch.inf).mT.contiguous()


def _unpacked(name: str, packed: Tensor) -> tuple[Tensor, ...]:
    checks.check_tensor(name, packed, checks.FLOATS, None)
    if packed.ndim < 4 or packed.shape[-3] != len(name):
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; it takes [..., {len(name)}, heads, head_dim]")
    return packed.unbind(-3)


@beside(or_theirs)
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """With `return_attn_probs`, the third result is None."""
    out, lse = attend(
        q,
        k,
        v,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        return_attn_probs,
        None,
        dropout_p,
        deterministic,
    )
    return (out, lse, None) if return_attn_probs else out


@beside(or_theirs)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """The longest lengths are not needed, so a wrong one does no harm."""
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        checks.check_tensor(name, offsets, (torch.int32,), None)
    if block_table is None:
        sequences = Sequences(q_offsets=cu_seqlens_q, k_offsets=cu_seqlens_k)
    else:
        sequences = Sequences(q_offsets=cu_seqlens_q, k_lengths=cu_seqlens_k.diff(), page_table=block_table)
    out, lse = attend(
        q,
        k,
        v,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        return_attn_probs,
        sequences,
        dropout_p,
        deterministic,
    )
    out, lse = _bounds.checked(out, lse, q, k, sequences, window_of(window_size)[0], "block_table")
    return (out, lse, None) if return_attn_probs else out


@beside(or_theirs)
def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` on [B, S, 3, H, D]."""
    q, k, v = _unpacked("qkv", qkv)
    return flash_attn_func(q, k, v, *args, **kwargs)


@beside(or_theirs)
def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` on [B, S, 2, Hkv, D]."""
    k, v = _unpacked("kv", kv)
    return flash_attn_func(q, k, v, *args, **kwargs)


@beside(or_theirs)
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func` on [T, 3, H, D]."""
    q, k, v = _unpacked("qkv", qkv)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


@beside(or_theirs)
def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func` on [T, 2, Hkv, D]."""
    k, v = _unpacked("kv", kv)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)
