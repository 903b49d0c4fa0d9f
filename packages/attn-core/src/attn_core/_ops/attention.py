"""The `attention` op."""

import math
import operator
from typing import Any, Literal, overload

import torch
from torch import Tensor

from attn_core import _details
from attn_core._dispatch import resolve
from attn_core._masks.kinds import Mask, check_mask
from attn_core._ops import attention_general, checks
from attn_core._ops.attention_general import Mod
from attn_core._ops.contract import Op
from attn_core._ops.sequences import Sequences, checked_sequences, layout_of, mean_lengths, with_batch_axis

# Each feature with the keyword by which a forward gets it.
_KEYWORDS = {
    "structured_mask": "structure", "sequences": "sequences", "softcap": "softcap", "sink": "sink",
    "alibi": "alibi_slopes", "dropout": "dropout", "score_mod": "score_mod", "mask_mod": "mask_mod",
}  # fmt: skip
OP = Op(
    name="attention",
    dims={"head_dim": 128},
    features=("gqa", "lse", "causal", "window", "dense_mask", "value_dim", *_KEYWORDS),
    reference="attn_core._ops.attention_general:forward",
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


def _checked_scores(
    q: Tensor, batch: int, softcap: float | None, sink: Tensor | None, slopes: Tensor | None, dropout: float
) -> dict[str, Any]:
    heads = q.shape[2]
    if softcap is not None and not (checks.is_real(softcap) and 0 < softcap < math.inf):
        raise ValueError(f"softcap is {softcap!r}; it takes a finite number above 0, or None")
    if not checks.is_real(dropout) or not 0 <= dropout < 1:
        raise ValueError(f"dropout is {dropout!r}; it takes a probability from 0, below 1")
    for name, x, shapes in (("sink", sink, [(heads,)]), ("alibi_slopes", slopes, [(heads,), (batch, heads)])):
        if x is not None:
            checks.check_tensor(name, x, checks.FLOATS, q.device)
            if tuple(x.shape) not in shapes:
                raise ValueError(f"{name} has shape {tuple(x.shape)}; it takes {' or '.join(map(str, shapes))}")
    return {
        "softcap": None if softcap is None else float(softcap),
        "sink": None if sink is None else sink.float().contiguous(),
        "alibi_slopes": None if slopes is None else slopes.float().contiguous().expand(batch, -1),
        "dropout": float(dropout) or None,
    }


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = ..., window: Window | None = ..., scale: float | None = ...,
    mask: Mask | None = ..., sequences: Sequences | None = ..., softcap: float | None = ..., sink: Tensor | None = ...,
    alibi_slopes: Tensor | None = ..., dropout: float = ..., score_mod: Mod | None = ..., mask_mod: Mod | None = ...,
    return_lse: Literal[False] = ..., backend: str | None = ...
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = ..., window: Window | None = ..., scale: float | None = ...,
    mask: Mask | None = ..., sequences: Sequences | None = ..., softcap: float | None = ..., sink: Tensor | None = ...,
    alibi_slopes: Tensor | None = ..., dropout: float = ..., score_mod: Mod | None = ..., mask_mod: Mod | None = ...,
    return_lse: Literal[True], backend: str | None = ...
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    mask: Mask | None = None,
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
    q, k, v = checks.autocast_qkv(q, k, v)
    if sequences is not None:
        if not isinstance(sequences, Sequences):
            raise TypeError(f"sequences has type {type(sequences).__name__}; it takes an attn_core.Sequences")
        if mask is not None:
            raise ValueError("mask is given with sequences; it takes None then, or a mask_mod in its place")
        q = with_batch_axis("q", q, sequences.q_offsets)
        k, v = with_batch_axis("k", k, sequences.k_offsets), with_batch_axis("v", v, sequences.k_offsets)
    checks.check_qkv(q, k, v, any_value_dim=True, any_batch=sequences is not None)
    checks.check_flag("causal", causal)
    checks.check_flag("return_lse", return_lse)
    head_dim = operator.index(q.shape[3])
    left, right = _checked_window(window)
    scale = checks.checked_scale(scale, head_dim)
    sequences, batch = (None, q.shape[0]) if sequences is None else checked_sequences(sequences, q, k)
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if mask is not None:
        check_mask(mask, full, q.device)
    dense, structure = (mask.expand(full), None) if isinstance(mask, Tensor) else (None, mask)
    mods = {"score_mod": score_mod, "mask_mod": mask_mod}
    for name, mod in mods.items():
        if mod is not None and not callable(mod):
            raise TypeError(f"{name} is {mod!r}; it takes a function or None")
    options = {"structure": structure, "sequences": sequences, **mods}
    options |= _checked_scores(q, batch, softcap, sink, alibi_slopes, dropout)

    features = OP.features_used(
        q.shape[2] != k.shape[2], return_lse, causal, left >= 0 or right >= 0, dense is not None,
        v.shape[3] != head_dim, *(options[keyword] is not None for keyword in _KEYWORDS.values()),
    )  # fmt: skip
    learnable = [x for x in (sink, alibi_slopes) if x is not None and x.requires_grad]
    details = (
        *_details.sizes_of(batch, q.shape[2], k.shape[2], *mean_lengths(sequences, q, k, batch)),
        operator.index(v.shape[3]), _details.constant(float(dropout)), layout_of(sequences),
        len(learnable) > 0 and torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(),
        torch.compiler.is_compiling(),
    )  # fmt: skip
    forward = resolve(OP.name, (q, k, v, *learnable), (("head_dim", head_dim),), features, backend, details)
    if q.numel() == 0 or v.numel() == 0:
        forward = attention_general.forward
    used = {name: value for name, value in options.items() if value is not None}
    out, lse = forward(q, k, v, dense, causal, left, right, scale, return_lse, **used)
    if sequences is not None and sequences.q_offsets is not None:
        out, lse = out[0], lse[0] if return_lse else lse
    return (out, lse) if return_lse else out
