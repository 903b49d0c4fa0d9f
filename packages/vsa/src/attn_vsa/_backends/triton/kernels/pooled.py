"""The kernels that take queries against the pooled blocks: to score those, and to add the skipped ones to the softmax."""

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


@triton.jit
def pooled_logits(
    rows: Float, keys: Ptr, bias: Ptr, first: Int, blocks: Int, scale: Float, DIM: tl.constexpr, KEYS: tl.constexpr
) -> Float:
    """In base 2, for KEYS pooled blocks. Those beyond the last have -inf."""
    columns = first + tl.arange(0, KEYS)
    products = tl.dot(rows, load_tile(keys, DIM, first, blocks - first, KEYS, DIM).T)
    return products * (scale * LOG2_E) + tl.load(bias + columns, columns < blocks, float("-inf")) * LOG2_E


@triton.jit
def value_moves(rows: Float, q_mean: Ptr, covariance: Ptr, DIM: tl.constexpr, CHANNELS: tl.constexpr) -> Float:
    """How far these queries move so many channels of a pooled value."""
    matrix = tl.load(covariance + tl.arange(0, DIM)[:, None] * DIM + tl.arange(0, CHANNELS))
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
    scale: Float,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes one query block."""
    _, head, first = locate(queries, heads, 64)
    kv_head = head // (heads // kv_heads)
    pooled_keys, bias = pooled_keys + kv_head * blocks * DIM, bias + kv_head * blocks
    tokens = load_tokens(order + head * order_h, first, queries, queries, 64)
    rows = gather(q + head * q_h, q_s, tokens, DIM).to(pooled_keys.dtype.element_ty)

    top, total = tl.full([64], NO_TOP, tl.float32), tl.zeros([64], tl.float32)
    for start in range(0, blocks, KEYS):
        logits = pooled_logits(rows, pooled_keys, bias, start, blocks, scale, DIM, KEYS)
        weights, top, factor = softmax_step(logits, 1.0, top)
        total = total * factor + tl.sum(weights, 1)
    offsets = tl.where(tokens >= 0, -2 * (top + tl.log2(total)), float("-inf"))

    # Transposed, so that the sum over the queries stays within a warp.
    scores += tl.program_id(0).to(tl.int64) * blocks
    for start in range(0, blocks, KEYS):
        columns = start + tl.arange(0, KEYS)
        products = tl.dot(load_tile(pooled_keys, DIM, start, blocks - start, KEYS, DIM), rows.T)
        biases = tl.load(bias + columns, columns < blocks, 0.0) * (2 * LOG2_E)
        squares = tl.sum(tl.exp2(products * (2 * scale * LOG2_E) + offsets + biases[:, None]), 1)
        tie_breaks = (first // 64 * 389 + columns * 633) % 1024 * 1e-5
        found = tl.log2(squares / tl.minimum(queries - first, 64) + 1e-30) + tie_breaks
        tl.store(scores + columns, tl.where(columns < text_blocks, float("inf"), found), columns < blocks)


@kernel
def list_blocks(
    scores: Ptr, thresholds: Ptr, indices: Ptr, counts: Ptr, queries: Int, blocks: Int, CHUNK: tl.constexpr
) -> None:
    """A program writes one query block's list, in ascending order."""
    row = tl.program_id(0).to(tl.int64)
    threshold, count = tl.load(thresholds + row // tl.cdiv(queries, 64)), 0
    for start in range(0, blocks, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        is_kept = tl.load(scores + row * blocks + columns, columns < blocks, float("-inf")) > threshold
        tl.store(indices + row * blocks + count + tl.cumsum(is_kept.to(tl.int32), 0) - 1, columns, is_kept)
        count += tl.sum(is_kept.to(tl.int32), 0)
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
    bias: Ptr,
    covariance: Ptr,
    q_mean: Ptr,
    scores: Ptr,
    thresholds: Ptr,
    queries: Int,
    blocks: Int,
    heads: Int,
    kv_heads: Int,
    scale: Float,
    LARGEST: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Continues one query block's softmax from the exact pairs' output and lse."""
    _, head, first = locate(queries, heads, 64)
    kv_head, threshold = head // (heads // kv_heads), tl.load(thresholds + head)
    if tl.abs(threshold) == float("inf"):  # the head is dense, or nothing was skipped
        return
    pooled_keys, pooled_values = pooled_keys + kv_head * blocks * DIM, pooled_values + kv_head * blocks * DIM
    bias, scores = bias + kv_head * blocks, scores + tl.program_id(0).to(tl.int64) * blocks
    tokens = load_tokens(order + head * order_h, first, queries, queries, 64)
    rows = gather(q + head * q_h, q_s, tokens, DIM).to(pooled_keys.dtype.element_ty)
    exact_top = tl.load(lse + tokens.to(tl.int64) * heads + head, tokens >= 0, 0.0) * LOG2_E

    top, total = tl.maximum(exact_top, NO_TOP), tl.zeros([64], tl.float32)
    result = tl.zeros([64, DIM], tl.float32)
    for start in range(0, blocks, KEYS):
        columns = start + tl.arange(0, KEYS)
        is_kept = tl.load(scores + columns, columns < blocks, 0.0) > threshold
        logits = pooled_logits(rows, pooled_keys, bias, start, blocks, scale, DIM, KEYS)
        weights, top, factor = softmax_step(logits + tl.where(is_kept, float("-inf"), 0.0), 1.0, top)
        total = total * factor + tl.sum(weights, 1)
        values = load_tile(pooled_values, DIM, start, blocks - start, KEYS, DIM)
        result = tl.dot(weights.to(values.dtype), values, result * factor[:, None])

    result += total[:, None] * value_moves(rows, q_mean + kv_head * DIM, covariance + kv_head * DIM * DIM, DIM, DIM)
    share = tl.exp2(exact_top - top)
    result += share[:, None] * gather(out + head * out_h, out_s, tokens, DIM).to(tl.float32)
    result = tl.clamp(result / (total + share)[:, None], -LARGEST, LARGEST, tl.PropagateNan.ALL)
    scatter(out + head * out_h, out_s, tokens, result, DIM)
