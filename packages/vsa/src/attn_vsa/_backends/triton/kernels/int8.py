"""Attention with INT8 scores. Keys have a scale for each 64, and queries one each; P V stays in 16 bits."""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr
from attn_vsa._backends.triton.kernels.tiles import (
    LN_2,
    NO_TOP,
    gather,
    kernel,
    list_length,
    load_tile,
    load_tokens,
    locate,
    scatter,
    softmax_step,
    valid_keys,
)


@triton.jit
def magnitudes(x: Float) -> Int:
    """As integers, among which NaN is the largest. So it spoils a scale, and does not pass for a number."""
    return tl.abs(x).to(tl.int32, bitcast=True)


@triton.jit
def step_for(largest: Int) -> Float:
    return largest.to(tl.float32, bitcast=True) * (1 / 127) + 1e-30


@triton.jit
def rounded(x: Float) -> Int:
    """Adding 1.5 * 2^23 leaves the nearest integer in the lowest byte."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def quantized_queries(rows: Float, balance: Ptr, DIM: tl.constexpr) -> tuple[Int, Float]:
    x = rows.to(tl.float32) * tl.load(balance + tl.arange(0, DIM))
    steps = step_for(tl.max(magnitudes(x), 1))
    return rounded(x * (1 / steps)[:, None]), steps


@kernel
def forward(
    q: Ptr,
    q_b: Int,
    q_s: Int,
    q_h: Int,
    k: Ptr,
    k_b: Int,
    k_h: Int,
    v: Ptr,
    v_b: Int,
    v_s: tl.constexpr,
    v_h: Int,
    out: Ptr,
    out_b: Int,
    out_s: Int,
    out_h: Int,
    lse: Ptr,
    order: Ptr,
    order_h: Int,
    scales: Ptr,
    balance: Ptr,
    indices: Ptr,
    index_b: Int,
    index_h: Int,
    index_n: Int,
    width: Int,
    counts: Ptr,
    count_b: Int,
    count_h: Int,
    count_n: Int,
    has_counts: Int,
    lengths: Ptr,
    has_lengths: Int,
    queries: Int,
    keys: Int,
    heads: Int,
    kv_heads: Int,
    scale_log2: Float,
    IS_ORDERED: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """As the 16-bit forward. With `order`, each row is read from and written to the token that it names."""
    batch, head, first = locate(queries, heads, ROWS)
    kv_head, q_block = head // (heads // kv_heads), (first // BLOCK).to(tl.int64)
    k += batch * k_b + kv_head * k_h
    v += batch * v_b + kv_head * v_h
    scales += (batch * kv_heads + kv_head) * tl.cdiv(keys, 64) * 4
    indices += batch * index_b + head * index_h + q_block * index_n
    count = list_length(counts + batch * count_b + head * count_h + q_block * count_n, has_counts, width)
    if IS_ORDERED:
        tokens = load_tokens(order + head * order_h, first, queries, queries, ROWS)
    else:
        tokens = tl.where(first + tl.arange(0, ROWS) < queries, first + tl.arange(0, ROWS), -1)
    rows = gather(q + batch * q_b + head * q_h, q_s, tokens, DIM)
    q_tile, steps = quantized_queries(rows, balance + (batch * kv_heads + kv_head) * DIM, DIM)
    steps *= scale_log2

    top = tl.full([ROWS], NO_TOP, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, DIM], tl.float32)
    STEPS: tl.constexpr = BLOCK // KEYS
    for step in range(count * STEPS):
        block = tl.load(indices + step // STEPS)
        start, valid = valid_keys(block, step % STEPS * KEYS, lengths, has_lengths, keys, BLOCK)
        of_keys = tl.load(scales + start // 64 * 4, valid > 0, 1.0)
        scores = tl.dot(q_tile, load_tile(k, DIM, start, valid, KEYS, DIM).T).to(tl.float32)
        if valid < KEYS:
            scores = tl.where(tl.arange(0, KEYS)[None, :] < valid, scores, float("-inf"))
        weights, top, factor = softmax_step(scores, tl.maximum(steps * of_keys, 1e-30, tl.PropagateNan.ALL), top)
        total = total * factor + tl.sum(weights, 1)
        v_tile = load_tile(v, v_s, start, valid, KEYS, DIM)
        result = tl.dot(weights.to(v_tile.dtype), v_tile, result * factor[:, None])

    scatter(out + batch * out_b + head * out_h, out_s, tokens, result / tl.where(total == 0, 1.0, total)[:, None], DIM)
    tl.store(lse + (batch * queries + tokens) * heads + head, (top + tl.log2(total)) * LN_2, tokens >= 0)
