"""The steps of the indexer's loss. A query has either `indices`, or a range of the rows, which are then its columns."""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr, kernel
from attn_sparse_mla_v4._backends.triton.kernels.gathered import load_heads, load_rows, places

_SIZES = ("queries", "heads", "width")


@triton.jit
def _bounds(ranges: Ptr, query: Int, exists: Int) -> tuple[Int, Int]:
    return tl.load(ranges + 2 * query, exists, 0), tl.load(ranges + 2 * query + 1, exists, 0)


@triton.jit
def _in_range(ranges: Ptr, query: Int, queries: Int, column: Int) -> Int:
    """[columns, queries]."""
    start, end = _bounds(ranges, query, query < queries)
    return (column[:, None] >= start) & (column[:, None] < end)


@kernel(_SIZES)
def head_sums(
    q: Ptr,
    q_stride: Int,
    q_head_stride: Int,
    rows: Ptr,
    row_stride: Int,
    indices: Ptr,
    ranges: Ptr,
    of_heads: Ptr,
    out: Ptr,
    scale: Float,
    absent: Float,
    queries: Int,
    heads: Int,
    width: Int,
    dim: Int,
    IS_SOFTMAX: tl.constexpr,
    QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Over the heads: of exp(scale q.k - of_heads), or else of of_heads max(0, q.k).

    With ranges, several queries share a tile of rows. Heads lie along the products' last axis, where a sum is cheap.
    """
    group, column = places(tl.cdiv(width, KEYS), KEYS)
    query = group * QUERIES + tl.arange(0, QUERIES)
    if indices is None:
        counts = _in_range(ranges, query, queries, column)
        slot = tl.where(column < width, column, -1)
    else:
        slot = tl.load(indices + group * width + column, column < width, -1)
        counts = slot[:, None] >= 0
    sums, pair = tl.zeros([KEYS, QUERIES], tl.float32), tl.arange(0, QUERIES * HEADS)
    owner = group * QUERIES + pair // HEADS
    for first_head in tl.range(0, tl.max(counts.to(tl.int32)) * heads, HEADS, disable_licm=True):
        head = first_head + pair % HEADS
        exists, start = (owner < queries) & (head < heads), q + owner * q_stride + head.to(tl.int64) * q_head_stride
        x = tl.zeros([KEYS, QUERIES * HEADS], tl.float32)
        for first in range(0, dim, 64):
            channel = first + tl.arange(0, 64)
            some = tl.load(start[:, None] + channel, exists[:, None], 0)
            x = tl.dot(load_rows(rows, row_stride, slot, channel), tl.trans(some), x)
        if IS_SOFTMAX:
            lse = tl.load(of_heads + owner * heads + head, exists, float("inf"))
            x = tl.exp2(x * (scale * 1.4426950408889634) - lse * 1.4426950408889634)
        else:
            x = tl.maximum(x, 0, propagate_nan=tl.PropagateNan.ALL) * tl.load(
                of_heads + owner * heads + head, exists, 0
            )
        sums += tl.sum(tl.reshape(x, [KEYS, QUERIES, HEADS]), 2)
    is_stored = (column[:, None] < width) & (query < queries)
    tl.store(out + query * width + column[:, None], tl.where(counts, sums, absent), is_stored)


@kernel(_SIZES)
def query_gradients(
    q: Ptr,
    q_stride: Int,
    q_head_stride: Int,
    keys: Ptr,
    key_stride: Int,
    indices: Ptr,
    ranges: Ptr,
    weights: Ptr,
    grad_logits: Ptr,
    grad_q: Ptr,
    grad_weights: Ptr,
    grad_keys: Ptr,
    heads: Int,
    width: Int,
    IS_ADDED: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Those of q and the weights, both contiguous.

    With indices, each also gives a term of its key's gradient. That is added to `grad_keys`, or else stored there,
    in [programs, M, DIM].
    """
    query, head = places(tl.cdiv(heads, HEADS), HEADS)
    place, channel = query * heads + head, tl.arange(0, DIM)
    some, weight = (
        load_heads(q + query * q_stride, q_head_stride, head, heads, channel),
        tl.load(weights + place, head < heads, 0),
    )
    of_q, of_weights = tl.zeros([HEADS, DIM], tl.float32), tl.zeros([HEADS], tl.float32)
    start, end = _bounds(ranges, query, True) if indices is None else (0, width)
    for first in tl.range(start, end, KEYS, disable_licm=True):
        column = first + tl.arange(0, KEYS)
        slot = (
            tl.where(column < end, column, -1)
            if indices is None
            else tl.load(indices + query * width + column, column < end, -1)
        )
        rows = load_rows(keys, key_stride, slot, channel)
        x = tl.dot(some, tl.trans(rows))
        passed = tl.where(x > 0, tl.load(grad_logits + query * width + column, column < end, 0), 0)
        of_weights += tl.sum(passed * x, 1)
        factors = (passed * weight[:, None]).to(rows.dtype)
        of_q = tl.dot(factors, rows, of_q)
        if indices is not None:
            terms, is_row = tl.dot(tl.trans(factors), some), slot[:, None] >= 0
            if IS_ADDED:
                tl.atomic_add(grad_keys + slot[:, None].to(tl.int64) * DIM + channel, terms, is_row, sem="relaxed")
            else:
                tile = grad_keys + (tl.program_id(0).to(tl.int64) * width + first) * DIM
                tl.store(tile + (tl.arange(0, KEYS)[:, None] * DIM + channel), terms, is_row)
    tl.store(grad_q + place[:, None] * DIM + channel, of_q, head[:, None] < heads)
    tl.store(grad_weights + place, of_weights, head < heads)


@kernel(_SIZES)
def key_gradients(
    q: Ptr,
    q_stride: Int,
    q_head_stride: Int,
    keys: Ptr,
    key_stride: Int,
    ranges: Ptr,
    weights: Ptr,
    grad_logits: Ptr,
    terms: Ptr,
    queries: Int,
    heads: Int,
    width: Int,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """With ranges: what each run of QUERIES gives to the keys' gradient, in `terms` [runs, M, DIM]."""
    run, column = places(tl.cdiv(width, KEYS), KEYS)
    every, channel = run * QUERIES + tl.arange(0, QUERIES), tl.arange(0, DIM)
    starts, ends = _bounds(ranges, every, every < queries)
    sees = (starts <= tl.max(column)) & (ends > tl.min(column)) & (starts < ends)
    first, last = tl.min(tl.where(sees, every, queries)).to(tl.int32), tl.max(tl.where(sees, every, -1)).to(tl.int32)
    rows, tiles = load_rows(keys, key_stride, tl.where(column < width, column, -1), channel), tl.cdiv(heads, HEADS)
    sums = tl.zeros([KEYS, DIM], tl.float32)
    for step in range(first * tiles, (last + 1) * tiles):
        query, head = tl.cast(step // tiles, tl.int64), step % tiles * HEADS + tl.arange(0, HEADS)
        start, end = _bounds(ranges, query, True)
        grad = tl.where(
            (column >= start) & (column < end), tl.load(grad_logits + query * width + column, column < width, 0), 0
        )
        some = load_heads(q + query * q_stride, q_head_stride, head, heads, channel)
        factors = grad[:, None] * tl.load(weights + query * heads + head, head < heads, 0)
        sums = tl.dot(tl.where(tl.dot(rows, tl.trans(some)) > 0, factors, 0).to(rows.dtype), some, sums)
    tl.store(terms + (run * width + column[:, None]) * DIM + channel, sums, column[:, None] < width)
