"""The `attention` op."""

import operator
from typing import Literal, overload

import torch
from torch import Tensor

from attn_core._dispatch import resolve
from attn_core._ops import attention_reference, checks
from attn_core._ops.contract import Op

OP = Op(
    name="attention",
    dims={"head_dim": 128},
    features=("gqa", "lse", "causal", "window", "dense_mask", "value_dim"),
    reference="attn_core._ops.attention_reference:forward",
    cases="attn_core._conformance.attention_cases:SCENARIOS",
)

Window = tuple[int | None, int | None]


def _checked_window(window: Window | None) -> tuple[int, int]:
    """Both sides as ints, -1 standing for no limit."""
    if window is None:
        return -1, -1
    sides = [-1 if side is None else side for side in window] if isinstance(window, (tuple, list)) else []
    if len(sides) != 2 or not all(checks.is_int(side) and side >= -1 for side in sides):
        raise ValueError(
            f"window is {window!r}; it takes (left, right), each a number of keys from 0, or None or -1 for all"
        )
    return int(sides[0]), int(sides[1])


def _checked_mask(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    checks.check_tensor("mask", mask, (torch.bool,), q.device)
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if mask.ndim > 4 or any(
        size != 1 and size != wanted for size, wanted in zip(mask.shape[::-1], full[::-1], strict=False)
    ):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; it must broadcast to [batch, heads, queries, keys] = {full}"
        )
    return mask.expand(full)


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = ..., window: Window | None = ..., scale: float | None = ...,
    mask: Tensor | None = ..., return_lse: Literal[False] = ..., backend: str | None = ...
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = ..., window: Window | None = ..., scale: float | None = ...,
    mask: Tensor | None = ..., return_lse: Literal[True], backend: str | None = ...
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    mask: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over the keys that `causal`, `window` and `mask` all leave visible.

    Query i stands at position p = i + Sk - Sq, so the last query lines up with the last key.

    Args:
        q: [B, Sq, H, D].
        k: [B, Sk, Hkv, D], where Hkv divides H. Query head h reads head h // (H / Hkv).
        v: [B, Sk, Hkv, Dv].
        causal: hide the keys after p.
        window: (left, right) shows keys p - left to p + right. None or -1 leaves a side open.
        scale: multiplies the scores; by default D ** -0.5.
        mask: bool, broadcast to [B, H, Sq, Sk]; True is visible.
        return_lse: also return the natural log of each softmax's denominator, fp32 [B, Sq, H], without gradient.
        backend: the implementation to use; by default the best that accepts the call.

    Returns:
        [B, Sq, H, Dv] in q's dtype. A query that sees nothing gives 0, with an lse of -inf.
    """
    q, k, v = checks.autocast_qkv(q, k, v)
    checks.check_qkv(q, k, v, any_value_dim=True)
    checks.check_flag("causal", causal)
    checks.check_flag("return_lse", return_lse)
    head_dim = operator.index(q.shape[3])
    left, right = _checked_window(window)
    scale = checks.checked_scale(scale, head_dim)
    mask = None if mask is None else _checked_mask(mask, q, k)

    features = OP.features_used(
        q.shape[2] != k.shape[2], return_lse, causal, left >= 0 or right >= 0, mask is not None, v.shape[3] != head_dim
    )
    forward = resolve(OP.name, (q, k, v), (("head_dim", head_dim),), features, backend)
    if q.numel() == 0 or v.numel() == 0:
        forward = attention_reference.forward
    out, lse = forward(q, k, v, mask, causal, left, right, scale, return_lse)
    return (out, lse) if return_lse else out
