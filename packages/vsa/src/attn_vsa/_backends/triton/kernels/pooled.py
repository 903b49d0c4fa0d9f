"""Queries against the pooled blocks: to score those, and to add the skipped ones to the softmax.

Pooled keys carry the scale, and logits are in base 2. Biases are fp16, in rows that are padded to whole steps. They
join the logits through a GEMM with a one-hot factor, since Triton would load a plain vector once for every thread.
"""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr
from attn_vsa._backends.triton.kernels.tiles import (
    LOG2_E,
    NO_TOP,
    gather,
    kernel,
    load_tile,
    load_tokens,
    locate,
    scatter,
    softmax_step,
)

HIDDEN = tl.constexpr(-60000.0)
"""The bias of a block that takes no part."""


@triton.jit
def padded(blocks: Int) -> Int:
    return tl.cdiv(blocks, 128) * 128


@triton.jit
def one_hot(places: Int) -> Float:
    return (places[:, None] == tl.arange(0, 16)).to(tl.float16)


@triton.jit
def pooled_logits(
    rows: Float, picks: Float, keys: Ptr, biases: Ptr, first: Int, blocks: Int, DIM: tl.constexpr, KEYS: tl.constexpr
) -> Float:
    """For KEYS pooled blocks. `biases` points to 16 rows, of which each query picks one."""
    products = tl.dot(rows, load_tile(keys, DIM, first, blocks - first, KEYS, DIM).T)
    return tl.dot(picks, tl.load(biases[:, None] + first + tl.arange(0, KEYS)), products)


@triton.jit
def value_moves(rows: Float, q_mean: Ptr, covariance: Ptr, DIM: tl.constexpr) -> Float:
    """How far these queries move a pooled value."""
    matrix = tl.load(covariance + tl.arange(0, DIM)[:, None] * DIM + tl.arange(0, DIM))
    return tl.dot((rows.to(tl.float32) - tl.load(q_mean + tl.arange(0, DIM))).to(matrix.dtype), matrix)


@kernel
def score(
    q: Ptr,
    q_s: Int,
    q_h: Int,
    order: Ptr,
    order_h: Int,
    pooled_keys: Ptr,
    bias: Ptr,
    scores: Ptr,
    queries: Int,
    blocks: Int,
    text_blocks: Int,
    heads: Int,
    kv_heads: Int,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes ROWS queries, which are several blocks, since L2 could not feed one at a time."""
    _, head, first = locate(queries, heads, ROWS)
    kv_head, picks = head // (heads // kv_heads), one_hot(tl.zeros([ROWS], tl.int32))
    pooled_keys += kv_head * blocks * DIM
    biases = bias + kv_head * padded(blocks) + tl.zeros([16], tl.int32)
    tokens = load_tokens(order + head * order_h, first, queries, queries, ROWS)
    rows = gather(q + head * q_h, q_s, tokens, DIM).to(pooled_keys.dtype.element_ty)

    top, total = tl.full([ROWS], NO_TOP, tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(0, blocks, KEYS):
        weights, top, factor = softmax_step(
            pooled_logits(rows, picks, pooled_keys, biases, start, blocks, DIM, KEYS), 1.0, top
        )
        total = total * factor + tl.sum(weights, 1)
    offsets = tl.where(first + tl.arange(0, ROWS) < queries, -2 * (top + tl.log2(total)), float("-inf"))

    # Transposed, so that the sum over a block's queries stays within a warp.
    own = first // 64 + tl.arange(0, ROWS // 64)
    scores += (head * tl.cdiv(queries, 64) + own) * blocks
    inverse_lengths = 1 / tl.minimum(queries - own * 64, 64)
    for start in range(0, blocks, KEYS):
        columns = start + tl.arange(0, KEYS)[:, None]
        products = tl.dot(load_tile(pooled_keys, DIM, start, blocks - start, KEYS, DIM), rows.T)
        logits = tl.dot(tl.load(biases[:, None] + start + tl.arange(0, KEYS)).T, picks.T, products)
        squares = tl.exp2(2 * logits + offsets).reshape(KEYS, ROWS // 64, 64)
        found = tl.log2(tl.sum(squares, 2) * inverse_lengths + 1e-30)
        found = tl.where(own + text_blocks == columns, 1.0, found) + (own * 389 + columns * 633) % 1024 * 1e-5
        tl.store(
            scores + columns,
            tl.where(columns < text_blocks, float("inf"), found),
            (columns < blocks) & (own * 64 < queries),
        )


@kernel
def list_blocks(
    scores: Ptr,
    thresholds: Ptr,
    bias: Ptr,
    indices: Ptr,
    counts: Ptr,
    row_biases: Ptr,
    queries: Int,
    blocks: Int,
    heads: Int,
    kv_heads: Int,
    CHUNK: tl.constexpr,
) -> None:
    """A program writes one query block's list, in ascending order, and a copy of the biases that hides that list."""
    row = tl.program_id(0).to(tl.int64)
    head = row // tl.cdiv(queries, 64)
    threshold, count, width = tl.load(thresholds + head), 0, padded(blocks)
    for start in range(0, width, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        is_kept = tl.load(scores + row * blocks + columns, columns < blocks, float("-inf")) > threshold
        tl.store(indices + row * blocks + count + tl.cumsum(is_kept.to(tl.int32), 0) - 1, columns, is_kept)
        count += tl.sum(is_kept.to(tl.int32), 0)
        biases = tl.load(bias + head // (heads // kv_heads) * width + columns, columns < width)
        tl.store(row_biases + row * width + columns, tl.where(is_kept, HIDDEN, biases), columns < width)
    tl.store(counts + row, count)


@kernel
def add_skipped(
    q: Ptr,
    q_s: Int,
    q_h: Int,
    out: Ptr,
    out_s: Int,
    out_h: Int,
    lse: Ptr,
    order: Ptr,
    order_h: Int,
    pooled_keys: Ptr,
    pooled_values: Ptr,
    row_biases: Ptr,
    covariance: Ptr,
    q_mean: Ptr,
    thresholds: Ptr,
    queries: Int,
    blocks: Int,
    heads: Int,
    kv_heads: Int,
    LARGEST: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Continues the softmax of ROWS queries from the exact pairs' output and lse."""
    _, head, first = locate(queries, heads, ROWS)
    if tl.abs(tl.load(thresholds + head)) == float("inf"):  # the head is dense, or nothing was skipped
        return
    kv_head, q_blocks, picks = head // (heads // kv_heads), tl.cdiv(queries, 64), one_hot(tl.arange(0, ROWS) // 64)
    pooled_keys, pooled_values = pooled_keys + kv_head * blocks * DIM, pooled_values + kv_head * blocks * DIM
    own = tl.minimum(first // 64 + tl.arange(0, 16) % (ROWS // 64), q_blocks - 1)
    biases = row_biases + (head * q_blocks + own) * padded(blocks)
    tokens = load_tokens(order + head * order_h, first, queries, queries, ROWS)
    rows = gather(q + head * q_h, q_s, tokens, DIM).to(pooled_keys.dtype.element_ty)

    top, total = tl.full([ROWS], NO_TOP, tl.float32), tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, DIM], tl.float32)
    for start in range(0, blocks, KEYS):
        weights, top, factor = softmax_step(
            pooled_logits(rows, picks, pooled_keys, biases, start, blocks, DIM, KEYS), 1.0, top
        )
        total = total * factor + tl.sum(weights, 1)
        values = load_tile(pooled_values, DIM, start, blocks - start, KEYS, DIM)
        result = tl.dot(weights.to(values.dtype), values, result * factor[:, None])

    # The shares of the two parts, and the first-order term.
    exact_top = tl.load(lse + tokens.to(tl.int64) * heads + head, tokens >= 0, 0.0) * LOG2_E
    of_exact, factor = tl.exp2(tl.minimum(exact_top - top, 0.0)), tl.exp2(tl.minimum(top - exact_top, 0.0))
    inverse = 1 / (of_exact + total * factor)
    result += total[:, None] * value_moves(rows, q_mean + kv_head * DIM, covariance + kv_head * DIM * DIM, DIM)
    exact = gather(out + head * out_h, out_s, tokens, DIM).to(tl.float32)
    result = result * (factor * inverse)[:, None] + exact * (of_exact * inverse)[:, None]
    scatter(out + head * out_h, out_s, tokens, tl.clamp(result, -LARGEST, LARGEST, tl.PropagateNan.ALL), DIM)
