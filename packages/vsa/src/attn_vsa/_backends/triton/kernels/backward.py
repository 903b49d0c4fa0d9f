"""Block-sparse attention backward, as two kernels without atomics, so gradients are reproducible.

Both recompute the scores from the unscaled 16-bit operands and apply the scale in fp32. Scaling an operand
first would round it again, which large scores turn into large errors.
"""

import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr
from attn_vsa._backends.triton.kernels.tiles import (
    flat_rows,
    kernel,
    list_length,
    load_tile,
    locate,
    store_tile,
    valid_keys,
)


@kernel
def query_gradient(
    q: Ptr,
    q_b: Int,
    q_s: Int,
    q_h: Int,
    k: Ptr,
    k_b: Int,
    k_s: Int,
    k_h: Int,
    v: Ptr,
    v_b: Int,
    v_s: Int,
    v_h: Int,
    grad: Ptr,
    grad_b: Int,
    grad_s: Int,
    grad_h: Int,
    out: Ptr,
    lse: Ptr,
    grad_q: Ptr,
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
    row_lse: Ptr,
    row_delta: Ptr,
    lengths: Ptr,
    has_lengths: Int,
    queries: Int,
    keys: Int,
    heads: Int,
    kv_heads: Int,
    scale: Float,
    scale_log2: Float,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Walks the lists as the forward does. It leaves base-2 lse and delta = grad . out, each [B, H, Sq]."""
    batch, head, first = locate(queries, heads, ROWS)
    kv_head, q_block = head // (heads // kv_heads), (first // BLOCK).to(tl.int64)
    k += batch * k_b + kv_head * k_h
    v += batch * v_b + kv_head * v_h
    indices += batch * index_b + head * index_h + q_block * index_n
    count = list_length(counts + batch * count_b + head * count_h + q_block * count_n, has_counts, width)
    q_tile = load_tile(q + batch * q_b + head * q_h, q_s, first, queries - first, ROWS, DIM)
    grad_tile = load_tile(grad + batch * grad_b + head * grad_h, grad_s, first, queries - first, ROWS, DIM)

    rows, inside = flat_rows(batch, head, first, queries, heads, ROWS), tl.arange(0, ROWS) < queries - first
    out_tile = tl.load(out + rows[:, None] * DIM + tl.arange(0, DIM)[None, :], inside[:, None], 0.0)
    delta = tl.sum(grad_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    lse_log2 = tl.load(lse + rows, inside, 0.0) * 1.4426950408889634
    by_head = (batch * heads + head) * queries + first + tl.arange(0, ROWS)
    tl.store(row_lse + by_head, lse_log2, inside)
    tl.store(row_delta + by_head, delta, inside)

    result = tl.zeros([ROWS, DIM], tl.float32)
    STEPS: tl.constexpr = BLOCK // KEYS
    for step in range(count * STEPS):
        block = tl.load(indices + step // STEPS)
        start, valid = valid_keys(block, step % STEPS * KEYS, lengths, has_lengths, keys, BLOCK)
        k_tile = load_tile(k, k_s, start, valid, KEYS, DIM)
        logits = tl.dot(q_tile, k_tile.T) * scale_log2 - lse_log2[:, None]
        weights = tl.exp2(tl.where(tl.arange(0, KEYS)[None, :] < valid, logits, float("-inf")))
        grad_weights = tl.dot(grad_tile, load_tile(v, v_s, start, valid, KEYS, DIM).T)
        result = tl.dot((weights * (grad_weights - delta[:, None])).to(k_tile.dtype), k_tile, result)
    store_tile(grad_q, rows, inside, result * scale, DIM)


@kernel
def key_value_gradients(
    q: Ptr,
    q_b: Int,
    q_s: Int,
    q_h: Int,
    k: Ptr,
    k_b: Int,
    k_s: Int,
    k_h: Int,
    v: Ptr,
    v_b: Int,
    v_s: Int,
    v_h: Int,
    grad: Ptr,
    grad_b: Int,
    grad_s: Int,
    grad_h: Int,
    grad_k: Ptr,
    grad_v: Ptr,
    readers: Ptr,
    readers_per_head: Int,
    starts: Ptr,
    row_lse: Ptr,
    row_delta: Ptr,
    lengths: Ptr,
    has_lengths: Int,
    queries: Int,
    keys: Int,
    heads: Int,
    kv_heads: Int,
    scale: Float,
    scale_log2: Float,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes KEYS keys and walks the query blocks that list them (see `invert_lists`), transposed."""
    batch, kv_head, first = locate(keys, kv_heads, KEYS)
    _, valid = valid_keys(first // BLOCK, first % BLOCK, lengths, has_lengths, keys, BLOCK)
    starts += (batch * kv_heads + kv_head) * (tl.cdiv(keys, BLOCK) + 1) + first // BLOCK
    begin = tl.load(starts)
    count = tl.where(valid > 0, tl.load(starts + 1) - begin, 0)
    readers += (batch * kv_heads + kv_head) * readers_per_head + begin
    k_tile = load_tile(k + batch * k_b + kv_head * k_h, k_s, first, valid, KEYS, DIM)
    v_tile = load_tile(v + batch * v_b + kv_head * v_h, v_s, first, valid, KEYS, DIM)
    q += batch * q_b
    grad += batch * grad_b
    row_lse += batch * heads * queries
    row_delta += batch * heads * queries
    first_head, q_blocks = kv_head * (heads // kv_heads), tl.cdiv(queries, BLOCK)

    k_result = tl.zeros([KEYS, DIM], tl.float32)
    v_result = tl.zeros([KEYS, DIM], tl.float32)
    STEPS: tl.constexpr = BLOCK // ROWS
    for step in range(count * STEPS):
        reader = tl.load(readers + step // STEPS)
        head, start = first_head + reader // q_blocks, reader % q_blocks * BLOCK + step % STEPS * ROWS
        q_tile = load_tile(q + head * q_h, q_s, start, queries - start, ROWS, DIM)
        grad_tile = load_tile(grad + head * grad_h, grad_s, start, queries - start, ROWS, DIM)
        by_head, present = head * queries + start + tl.arange(0, ROWS), tl.arange(0, ROWS) < queries - start
        # A query beyond the end is all zeros, so it adds nothing. A key beyond `valid` spoils only its own row.
        weights = tl.exp2(tl.dot(k_tile, q_tile.T) * scale_log2 - tl.load(row_lse + by_head, present, 0.0)[None, :])
        v_result = tl.dot(weights.to(grad_tile.dtype), grad_tile, v_result)
        grad_weights = tl.dot(v_tile, grad_tile.T) - tl.load(row_delta + by_head, present, 0.0)[None, :]
        k_result = tl.dot((weights * grad_weights).to(q_tile.dtype), q_tile, k_result)

    rows, inside = flat_rows(batch, kv_head, first, keys, kv_heads, KEYS), tl.arange(0, KEYS) < keys - first
    is_valid = tl.arange(0, KEYS)[:, None] < valid
    store_tile(grad_k, rows, inside, tl.where(is_valid, k_result * scale, 0.0), DIM)
    store_tile(grad_v, rows, inside, tl.where(is_valid, v_result, 0.0), DIM)
