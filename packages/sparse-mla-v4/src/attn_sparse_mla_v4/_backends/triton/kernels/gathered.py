"""Products of each query's heads with the rows that it selects, from which the training ops are put together.

Heads are [T, H, D] and rows [N, D], both with a last stride of 1. `indices` are contiguous [T, M], with -1 for no row.
Factors are contiguous [T, H, M]. Beyond a query's length they are neither written nor read.
"""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr, kernel

_SIZES = ("heads", "width")


@triton.jit
def _places(parts: Int, SIZE: tl.constexpr) -> tuple[Int, Int]:
    """The program's query, and its run of SIZE along an axis that has so many. A query's programs are neighbours."""
    return (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * SIZE + tl.arange(0, SIZE)


@triton.jit
def _heads(x: Ptr, head_stride: Int, head: Int, heads: Int, channel: Int) -> Float:
    return tl.load(x + head[:, None].to(tl.int64) * head_stride + channel, head[:, None] < heads, 0)


@triton.jit
def _rows(rows: Ptr, row_stride: Int, slot: Int, channel: Int) -> Float:
    return tl.load(rows + slot[:, None].to(tl.int64) * row_stride + channel, slot[:, None] >= 0, 0)


@triton.jit
def _products(
    x: Ptr, head_stride: Int, head: Int, heads: Int, rows: Ptr, row_stride: Int, slot: Int, DIM: tl.constexpr
) -> Float:
    sums = tl.zeros([head.shape[0], slot.shape[0]], tl.float32)
    for first in range(0, DIM, 64):
        channel = first + tl.arange(0, 64)
        sums = tl.dot(
            _heads(x, head_stride, head, heads, channel), tl.trans(_rows(rows, row_stride, slot, channel)), sums
        )
    return sums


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
    query, head = _places(tl.cdiv(heads, HEADS), HEADS)
    a = _heads(first + query * first_stride, first_head_stride, head, heads, tl.arange(0, DIM))
    b = _heads(second + query * second_stride, second_head_stride, head, heads, tl.arange(0, DIM))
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
    query, column = _places(width // KEYS, KEYS)
    if tl.min(column) >= tl.load(lengths + query):
        return
    slot, head = tl.load(indices + query * width + column), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    scores, grad_weights = tl.zeros([HEADS, KEYS], tl.float32), tl.zeros([HEADS, KEYS], tl.float32)
    q, grad_out = q + query * q_stride, grad_out + query * grad_stride
    for first in range(0, 512, 64):
        channel = first + tl.arange(0, 64)
        keys = tl.trans(_rows(rows, row_stride, slot, channel))
        scores = tl.dot(_heads(q, q_head_stride, head, heads, channel), keys, scores)
        grad_weights = tl.dot(_heads(grad_out, grad_head_stride, head, heads, channel), keys, grad_weights)
    if DIM > 512:
        scores += _products(q + 512, q_head_stride, head, heads, rows + 512, row_stride, slot, DIM - 512)

    place, exists = query * heads + head[:, None], head[:, None] < heads
    weight = tl.where(slot >= 0, tl.exp(scores * scale - tl.load(denominators + place, exists, 0)), 0)
    grad_score = tl.where(slot >= 0, weight * (grad_weights - tl.load(deltas + place, exists, 0)) * scale, 0)
    place = place * (width // KEYS * KEYS) + column
    tl.store(weights + place, weight, exists)
    tl.store(grad_scores + place, grad_score, exists)


@kernel(_SIZES)
def head_sums(
    q: Ptr,
    q_stride: Int,
    q_head_stride: Int,
    rows: Ptr,
    row_stride: Int,
    indices: Ptr,
    of_heads: Ptr,
    out: Ptr,
    scale: Float,
    heads: Int,
    width: Int,
    IS_SOFTMAX: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Over the heads: of exp(scale q.k - of_heads), or else of of_heads max(0, q.k). Where there is no row, 0."""
    query, column = _places(tl.cdiv(width, KEYS), KEYS)
    slot, sums = tl.load(indices + query * width + column, column < width, -1), tl.zeros([KEYS], tl.float32)
    for first in range(0, tl.where(tl.max(slot) >= 0, heads, 0), HEADS):
        head = first + tl.arange(0, HEADS)
        x = _products(q + query * q_stride, q_head_stride, head, heads, rows, row_stride, slot, DIM)
        of_head = tl.load(of_heads + query * heads + head, head < heads, 0)[:, None]
        x = tl.exp(x * scale - of_head) if IS_SOFTMAX else tl.maximum(x, 0, propagate_nan=tl.PropagateNan.ALL) * of_head
        sums += tl.sum(tl.where(head[:, None] < heads, x, 0), 0)
    tl.store(out + query * width + column, tl.where(slot >= 0, sums, 0), column < width)


@kernel(_SIZES)
def logit_factors(
    q: Ptr,
    q_stride: Int,
    q_head_stride: Int,
    rows: Ptr,
    row_stride: Int,
    indices: Ptr,
    lengths: Ptr,
    weights: Ptr,
    grad_logits: Ptr,
    factors: Ptr,
    grad_weights: Ptr,
    heads: Int,
    width: Int,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The gradients of the indexer's q.k, and of its weights."""
    query, head = _places(tl.cdiv(heads, HEADS), HEADS)
    place, sums, width = query * heads + head, tl.zeros([HEADS, KEYS], tl.float32), width // KEYS * KEYS
    weight = tl.load(weights + place, head < heads, 0)[:, None]
    for first in range(0, tl.load(lengths + query), KEYS):
        column = first + tl.arange(0, KEYS)
        slot = tl.load(indices + query * width + column)
        x = _products(q + query * q_stride, q_head_stride, head, heads, rows, row_stride, slot, DIM)
        passed = tl.where(x > 0, tl.load(grad_logits + query * width + column), 0)
        sums += passed * x
        tl.store(factors + place[:, None] * width + column, passed * weight, head[:, None] < heads)
    tl.store(grad_weights + place, tl.sum(sums, 1), head < heads)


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
    query, channel = _places(PARTS, CHANNELS)
    head, sums = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.zeros([HEADS, CHANNELS], tl.float32)
    width = width // KEYS * KEYS
    for first in range(0, tl.load(lengths + query), KEYS):
        column = first + tl.arange(0, KEYS)
        slot = tl.load(indices + query * width + column)
        sums = tl.dot(
            _heads(factors + query * heads * width, width, head, heads, column),
            _rows(rows, row_stride, slot, channel),
            sums,
        )
    tl.store(out + query * out_stride + head[:, None] * out_head_stride + channel, sums, head[:, None] < heads)


@kernel(_SIZES)
def mix_heads(
    factors: Ptr,
    x: Ptr,
    x_stride: Int,
    x_head_stride: Int,
    more_factors: Ptr,
    y: Ptr,
    y_stride: Int,
    y_head_stride: Int,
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
    """Each selection gets the sum of its factors times the heads of x, and of any more factors times those of y.

    That is added to its row of `out`, or else stored in [T x M, channels].
    """
    width = width // KEYS * KEYS
    block, channel = _places(PARTS, CHANNELS)
    query, column = block // (width // KEYS), block % (width // KEYS) * KEYS + tl.arange(0, KEYS)
    if tl.min(column) >= tl.load(lengths + query):
        return
    sums, start = tl.zeros([KEYS, CHANNELS], tl.float32), query * heads * width
    for first in range(0, heads, HEADS):
        head = first + tl.arange(0, HEADS)
        some = tl.trans(_heads(factors + start, width, head, heads, column))
        sums = tl.dot(some, _heads(x + query * x_stride, x_head_stride, head, heads, channel), sums)
        if y is not None:
            some = tl.trans(_heads(more_factors + start, width, head, heads, column))
            sums = tl.dot(some, _heads(y + query * y_stride, y_head_stride, head, heads, channel), sums)
    slot = tl.load(indices + query * width + column)[:, None]
    if IS_ADDED:
        tl.atomic_add(out + slot.to(tl.int64) * out_stride + channel, sums, slot >= 0, sem="relaxed")
    else:
        tl.store(out + (query * width + column[:, None]) * out_stride + channel, sums, slot >= 0)


@kernel(())
def add_in_order(
    terms: Ptr, order: Ptr, starts: Ptr, sums: Ptr, DIM: tl.constexpr, CHANNELS: tl.constexpr, TERMS: tl.constexpr
) -> None:
    """Adds to row n of `sums` the rows of `terms` that `order` lists from starts[n] to starts[n + 1]."""
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    start, end = tl.load(starts + row), tl.load(starts + row + 1)
    if start == end:
        return
    total = tl.zeros([TERMS, CHANNELS], tl.float32)
    for first in range(start, end, TERMS):
        place = first + tl.arange(0, TERMS)
        term = tl.load(order + place, place < end, -1)[:, None]
        total += tl.load(terms + term * DIM + channel, (term >= 0) & (channel < DIM), 0).to(tl.float32)
    sums += row * DIM + channel
    tl.store(sums, tl.load(sums, channel < DIM) + tl.sum(total, 0), channel < DIM)
