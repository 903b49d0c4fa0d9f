"""`attention`: dense attention with masks, sequences and changes to the scores."""

from typing import Literal, overload

from torch import Tensor

from attn_core._ops.attention import masks, recurrence, reference
from attn_core._ops.attention.args import AttentionArgs, Window
from attn_core._ops.attention.cells import Mod
from attn_core._ops.attention.sequences import Sequences
from attn_core.plugin import resolve


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    window: Window | None = ...,
    scale: float | None = ...,
    mask: masks.Mask | None = ...,
    sequences: Sequences | None = ...,
    softcap: float | None = ...,
    sink: Tensor | None = ...,
    alibi_slopes: Tensor | None = ...,
    dropout: float = ...,
    score_mod: Mod | None = ...,
    mask_mod: Mod | None = ...,
    return_lse: Literal[False] = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    window: Window | None = ...,
    scale: float | None = ...,
    mask: masks.Mask | None = ...,
    sequences: Sequences | None = ...,
    softcap: float | None = ...,
    sink: Tensor | None = ...,
    alibi_slopes: Tensor | None = ...,
    dropout: float = ...,
    score_mod: Mod | None = ...,
    mask_mod: Mod | None = ...,
    return_lse: Literal[True],
    backend: str | None = ...,
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    mask: masks.Mask | None = None,
    sequences: Sequences | None = None,
    softcap: float | None = None,
    sink: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout: float = 0,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over the keys that `causal`, `window`, `mask` and `mask_mod` all leave visible.

    Query i stands at position p = i + Sk - Sq, so the last query lines up with the last key.

    Args:
        q: [B, Sq, H, D].
        k: [B, Sk, Hkv, D], where Hkv divides H. Query head h reads head h // (H / Hkv).
        v: [B, Sk, Hkv, Dv].
        causal: hide the keys after p.
        window: (left, right) shows keys p - left to p + right. None or -1 leaves a side open.
        scale: multiplies the scores; by default D ** -0.5.
        mask: bool, broadcast to [B, H, Sq, Sk]; True is visible. Or a type of `attn_core.masks`.
        sequences: for packed, padded or paged tokens. It excludes `mask`.
        softcap: a scaled score s becomes softcap * tanh(s / softcap).
        sink: [H], a logit that joins each head's softmax and lse as it is, and brings no value.
        alibi_slopes: [H] or [B, H]. After the cap, the score of key j loses slope * |p - j|.
        dropout: the probability with which a weight is dropped.
        score_mod: FlexAttention's `(score, b, h, i, j) -> score`, applied after ALiBi.
        mask_mod: FlexAttention's `(b, h, i, j) -> bool`.
        return_lse: also return the natural log of each softmax's denominator, fp32 [B, Sq, H], without gradient.
        backend: the implementation to use; by default the best that accepts the call.

    Returns:
        [B, Sq, H, Dv] in q's dtype. A query that sees nothing gives 0, with an lse of -inf.
    """
    args = AttentionArgs.checked(
        q,
        k,
        v,
        causal=causal,
        window=window,
        scale=scale,
        mask=mask,
        sequences=sequences,
        softcap=softcap,
        sink=sink,
        alibi_slopes=alibi_slopes,
        dropout=dropout,
        score_mod=score_mod,
        mask_mod=mask_mod,
        return_lse=return_lse,
    )
    forward = resolve(args, backend)
    recurrence.count(args)
    out, lse = forward(args) if args.q.numel() and args.v.numel() else reference.forward(args)
    if sequences is not None and sequences.q_offsets is not None:
        out, lse = out[0], lse[0] if return_lse else lse
    return (out, lse) if return_lse else out
