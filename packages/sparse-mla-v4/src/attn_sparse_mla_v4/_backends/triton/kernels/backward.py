"""The backward of sparse MLA. Its factors, P and dS, are contiguous [T, H, M].

Beyond a query's length they are neither written nor read.
"""

import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr, kernel
from attn_sparse_mla_v4._backends.triton.kernels.gathered import load_heads, load_rows, places

_SIZES = ("heads", "width")


@kernel(_SIZES)
def row_sums(
    first: Ptr,
    first_stride: Int,
    first_head_stride: Int,
    second: Ptr,
    second_stride: Int,
    second_head_stride: Int,
    sums: Ptr,
    heads: Int,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Of the products of two tensors of heads, over the channels."""
    query, head = places(tl.cdiv(heads, HEADS), HEADS)
    a = load_heads(first + query * first_stride, first_head_stride, head, heads, tl.arange(0, DIM))
    b = load_heads(second + query * second_stride, second_head_stride, head, heads, tl.arange(0, DIM))
    tl.store(sums + query * heads + head, tl.sum(a.to(tl.float32) * b.to(tl.float32), 1), head < heads)


@kernel(_SIZES)
def attention_factors(
    q: Ptr,
    q_stride: Int,
    q_head_stride: Int,
    grad_out: Ptr,
    grad_stride: Int,
    grad_head_stride: Int,
    rows: Ptr,
    row_stride: Int,
    indices: Ptr,
    lengths: Ptr,
    denominators: Ptr,
    deltas: Ptr,
    weights: Ptr,
    grad_scores: Ptr,
    scale: Float,
    heads: Int,
    width: Int,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """P, and dS times the scale. `width` is a multiple of KEYS, as in all that have factors."""
    query, column = places(width // KEYS, KEYS)
    if tl.min(column) >= tl.load(lengths + query):
        return
    slot, head = tl.load(indices + query * width + column), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    scores, grad_weights = tl.zeros([HEADS, KEYS], tl.float32), tl.zeros([HEADS, KEYS], tl.float32)
    q, grad_out = q + query * q_stride, grad_out + query * grad_stride
    for first in range(0, 512, 64):
        channel = first + tl.arange(0, 64)
        keys = tl.trans(load_rows(rows, row_stride, slot, channel))
        scores = tl.dot(load_heads(q, q_head_stride, head, heads, channel), keys, scores)
        grad_weights = tl.dot(load_heads(grad_out, grad_head_stride, head, heads, channel), keys, grad_weights)
    if DIM > 512:
        channel = tl.arange(512, DIM)
        keys = tl.trans(load_rows(rows, row_stride, slot, channel))
        scores = tl.dot(load_heads(q, q_head_stride, head, heads, channel), keys, scores)

    place, exists = query * heads + head[:, None], head[:, None] < heads
    weight = tl.where(slot >= 0, tl.exp(scores * scale - tl.load(denominators + place, exists, 0)), 0)
    grad_score = tl.where(slot >= 0, weight * (grad_weights - tl.load(deltas + place, exists, 0)) * scale, 0)
    place = place * (width // KEYS * KEYS) + column
    tl.store(weights + place, weight, exists)
    tl.store(grad_scores + place, grad_score, exists)


@kernel(_SIZES)
def mix_rows(
    factors: Ptr,
    rows: Ptr,
    row_stride: Int,
    indices: Ptr,
    lengths: Ptr,
    out: Ptr,
    out_stride: Int,
    out_head_stride: Int,
    heads: Int,
    width: Int,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Each head gets the sum of its factors times their rows, for PARTS x CHANNELS channels."""
    query, channel = places(PARTS, CHANNELS)
    head, sums = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.zeros([HEADS, CHANNELS], tl.float32)
    width = width // KEYS * KEYS
    for first in range(0, tl.load(lengths + query), KEYS):
        column = first + tl.arange(0, KEYS)
        slot = tl.load(indices + query * width + column)
        sums = tl.dot(
            load_heads(factors + query * heads * width, width, head, heads, column),
            load_rows(rows, row_stride, slot, channel),
            sums,
        )
    tl.store(out + query * out_stride + head[:, None] * out_head_stride + channel, sums, head[:, None] < heads)


@kernel(_SIZES)
def mix_heads(
    grad_scores: Ptr,
    q: Ptr,
    q_stride: Int,
    q_head_stride: Int,
    weights: Ptr,
    grad_out: Ptr,
    grad_out_stride: Int,
    grad_out_head_stride: Int,
    indices: Ptr,
    lengths: Ptr,
    out: Ptr,
    out_stride: Int,
    heads: Int,
    width: Int,
    IS_ADDED: tl.constexpr,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """dK = dS^T Q + P^T dO for each selection. The rotary channels have no `grad_out`.

    That is added to its row of `out`, or else stored in [T x M, channels].
    """
    width = width // KEYS * KEYS
    block, channel = places(PARTS, CHANNELS)
    query, column = block // (width // KEYS), block % (width // KEYS) * KEYS + tl.arange(0, KEYS)
    if tl.min(column) >= tl.load(lengths + query):
        return
    sums, start = tl.zeros([KEYS, CHANNELS], tl.float32), query * heads * width
    for first in range(0, heads, HEADS):
        head = first + tl.arange(0, HEADS)
        some = tl.trans(load_heads(grad_scores + start, width, head, heads, column))
        sums = tl.dot(some, load_heads(q + query * q_stride, q_head_stride, head, heads, channel), sums)
        if grad_out is not None:
            some = tl.trans(load_heads(weights + start, width, head, heads, column))
            sums = tl.dot(
                some, load_heads(grad_out + query * grad_out_stride, grad_out_head_stride, head, heads, channel), sums
            )
    slot = tl.load(indices + query * width + column)[:, None]
    if IS_ADDED:
        tl.atomic_add(out + slot.to(tl.int64) * out_stride + channel, sums, slot >= 0, sem="relaxed")
    else:
        tl.store(out + (query * width + column[:, None]) * out_stride + channel, sums, slot >= 0)
