"""Block-sparse attention forward. A program takes ROWS queries and walks their list KEYS keys at a time.

The token strides of k and v are compile-time constants, which is worth 4% on Hopper. They change with a
model's head count and layout, not from call to call.
"""

import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr
from attn_vsa._backends.triton.kernels.tiles import (
    LN_2,
    NO_TOP,
    flat_rows,
    kernel,
    list_length,
    load_tile,
    locate,
    softmax_step,
    store_tile,
    valid_keys,
)


@kernel
def forward(
    q: Ptr,
    q_b: Int,
    q_s: Int,
    q_h: Int,
    k: Ptr,
    k_b: Int,
    k_s: tl.constexpr,
    k_h: Int,
    v: Ptr,
    v_b: Int,
    v_s: tl.constexpr,
    v_h: Int,
    out: Ptr,
    lse: Ptr,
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
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    batch, head, first = locate(queries, heads, ROWS)
    kv_head, q_block = head // (heads // kv_heads), (first // BLOCK).to(tl.int64)
    k += batch * k_b + kv_head * k_h
    v += batch * v_b + kv_head * v_h
    indices += batch * index_b + head * index_h + q_block * index_n
    count = list_length(counts + batch * count_b + head * count_h + q_block * count_n, has_counts, width)
    q_tile = load_tile(q + batch * q_b + head * q_h, q_s, first, queries - first, ROWS, DIM)

    top = tl.full([ROWS], NO_TOP, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, DIM], tl.float32)
    STEPS: tl.constexpr = BLOCK // KEYS
    for step in range(count * STEPS):
        block = tl.load(indices + step // STEPS)
        start, valid = valid_keys(block, step % STEPS * KEYS, lengths, has_lengths, keys, BLOCK)
        scores = tl.dot(q_tile, load_tile(k, k_s, start, valid, KEYS, DIM).T)
        if valid < KEYS:
            scores = tl.where(tl.arange(0, KEYS)[None, :] < valid, scores, float("-inf"))
        weights, top, factor = softmax_step(scores, scale_log2, top)
        total = total * factor + tl.sum(weights, 1)
        v_tile = load_tile(v, v_s, start, valid, KEYS, DIM)
        result = tl.dot(weights.to(v_tile.dtype), v_tile, result * factor[:, None])

    rows, inside = flat_rows(batch, head, first, queries, heads, ROWS), tl.arange(0, ROWS) < queries - first
    store_tile(out, rows, inside, result / tl.where(total == 0, 1.0, total)[:, None], DIM)
    tl.store(lse + rows, (top + tl.log2(total)) * LN_2, inside)
