"""Measures the error of some rows at every level of density: takes them against each block, and then mixes those."""

import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr
from attn_vsa._backends.triton.kernels.int8 import quantized_queries
from attn_vsa._backends.triton.kernels.pooled import one_hot, padded, pooled_logits, value_moves
from attn_vsa._backends.triton.kernels.tiles import LOG2_E, NO_TOP, gather, kernel, load_tile, load_tokens


@kernel
def attend_each_block(
    q: Ptr,
    q_s: Int,
    q_h: Int,
    v: Ptr,
    v_s: Int,
    v_h: Int,
    tokens: Ptr,
    order: Ptr,
    order_h: Int,
    lengths: Ptr,
    packed_keys: Ptr,
    scales: Ptr,
    balance: Ptr,
    outputs: Ptr,
    lses: Ptr,
    keys: Int,
    blocks: Int,
    heads: Int,
    kv_heads: Int,
    scale: Float,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    RUN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each block's lse and output, for 64 rows and their channels. The scores are INT8, as they will be."""
    GROUPS: tl.constexpr = ROWS // 64
    group, first = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS % tl.cdiv(blocks, RUN) * RUN
    head = (tl.program_id(0) // GROUPS // tl.cdiv(blocks, RUN)).to(tl.int64)
    kv_head, within = head // (heads // kv_heads), tl.arange(0, 64)
    rows = gather(q + head * q_h, q_s, tl.load(tokens + group * 64 + within), DIM)
    q_tile, steps = quantized_queries(rows, balance + kv_head * DIM, DIM)
    steps *= scale * LOG2_E
    v += kv_head * v_h + group * CHANNELS
    for block in tl.range(first, tl.minimum(first + RUN, blocks), num_stages=STAGES):
        flat_block, flat_rows = kv_head * blocks + block, (head * blocks + block) * ROWS + group * 64 + within
        k_tile = tl.load(packed_keys + flat_block * (64 * DIM) + within[:, None] * DIM + tl.arange(0, DIM))
        own = load_tokens(order + kv_head * order_h, block * 64, blocks * 64, keys, 64)
        scores = tl.dot(q_tile, k_tile.T).to(tl.float32) * (steps * tl.load(scales + flat_block * 4))[:, None]
        scores = tl.where(within < tl.load(lengths + block), scores, -1e30)
        top = tl.max(scores, 1)
        weights = tl.exp2(scores - top[:, None])
        total = tl.sum(weights, 1)
        output = tl.dot(weights.to(v.dtype.element_ty), gather(v, v_s, own, CHANNELS)) * (1 / total)[:, None]
        tl.store(outputs + flat_rows[:, None] * CHANNELS + tl.arange(0, CHANNELS), output.to(outputs.dtype.element_ty))
        tl.store(lses + flat_rows, top + tl.log2(total))


@kernel
def pool_each_block(
    q: Ptr,
    q_s: Int,
    q_h: Int,
    tokens: Ptr,
    pooled_keys: Ptr,
    bias: Ptr,
    covariance: Ptr,
    q_mean: Ptr,
    lses: Ptr,
    logits: Ptr,
    moves: Ptr,
    blocks: Int,
    heads: Int,
    kv_heads: Int,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """For 64 rows and 64 blocks: their logits if they are kept, and if they are skipped. Each row's lie together."""
    GROUPS: tl.constexpr = ROWS // 64
    group, first = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS % tl.cdiv(blocks, 64) * 64
    head = (tl.program_id(0) // GROUPS // tl.cdiv(blocks, 64)).to(tl.int64)
    kv_head, numbers, columns = head // (heads // kv_heads), group * 64 + tl.arange(0, 64), first + tl.arange(0, 64)
    rows = gather(q + head * q_h, q_s, tl.load(tokens + numbers), DIM).to(pooled_keys.dtype.element_ty)
    picks, biases = one_hot(tl.zeros([64], tl.int32)), bias + kv_head * padded(blocks) + tl.zeros([16], tl.int32)
    pooled = pooled_logits(rows, picks, pooled_keys + kv_head * blocks * DIM, biases, first, blocks, DIM, 64)
    flat_rows = (head * ROWS + numbers)[:, None]
    logits += flat_rows * 2 * blocks + columns
    tl.store(
        logits, tl.load(lses + (head * blocks + columns) * ROWS + numbers[:, None], columns < blocks), columns < blocks
    )
    tl.store(logits + blocks, pooled, columns < blocks)
    if first == 0:
        tl.store(
            moves + flat_rows * DIM + tl.arange(0, DIM),
            value_moves(rows, q_mean + kv_head * DIM, covariance + kv_head * DIM * DIM, DIM),
        )


@kernel
def mix_levels(
    outputs: Ptr,
    logits: Ptr,
    moves: Ptr,
    pooled_values: Ptr,
    scores: Ptr,
    thresholds: Ptr,
    tokens: Ptr,
    slots: Ptr,
    exact: Ptr,
    errors: Ptr,
    queries: Int,
    blocks: Int,
    heads: Int,
    kv_heads: Int,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    LEVELS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes one row. A level is a row of its GEMMs, and has each block either exact or pooled."""
    flat_row = tl.program_id(0).to(tl.int64)
    head, number = flat_row // ROWS, flat_row % ROWS
    outputs, logits = outputs + (head * blocks * ROWS + number) * CHANNELS, logits + flat_row * 2 * blocks
    pooled_values += head // (heads // kv_heads) * blocks * DIM + number // 64 * CHANNELS
    scores += (head * tl.cdiv(queries, 64) + tl.load(slots + head * queries + tl.load(tokens + number)) // 64) * blocks
    limits = tl.load(thresholds + head * LEVELS + tl.arange(0, LEVELS))

    # All levels share one offset. Where that underflows, the error is NaN, which no budget accepts.
    tops = tl.full([512], NO_TOP, tl.float32)
    for start in range(0, 2 * blocks, 512):
        tops = tl.maximum(
            tops, tl.load(logits + start + tl.arange(0, 512), start + tl.arange(0, 512) < 2 * blocks, NO_TOP)
        )
    top = tl.max(tops, 0)

    result, ones = (
        tl.zeros([LEVELS, CHANNELS], tl.float32),
        tl.full([KEYS, 16], 1.0, tl.float32).to(outputs.dtype.element_ty),
    )
    of_kept, of_skipped = tl.zeros([LEVELS, 16], tl.float32), tl.zeros([LEVELS, 16], tl.float32)
    for start in range(0, blocks, KEYS):
        columns = start + tl.arange(0, KEYS)
        is_kept = tl.load(scores + columns, columns < blocks, 0.0) > limits[:, None]
        if_kept = tl.exp2(tl.load(logits + columns, columns < blocks, float("-inf")) - top).to(ones.dtype)
        if_skipped = tl.exp2(tl.load(logits + blocks + columns, columns < blocks, float("-inf")) - top).to(ones.dtype)
        kept, skipped = (
            tl.where(is_kept, if_kept, tl.zeros_like(if_kept)),
            tl.where(is_kept, tl.zeros_like(if_kept), if_skipped),
        )
        result = tl.dot(kept, load_tile(outputs, ROWS * CHANNELS, start, blocks - start, KEYS, CHANNELS), result)
        result = tl.dot(skipped, load_tile(pooled_values, DIM, start, blocks - start, KEYS, CHANNELS), result)
        of_kept, of_skipped = tl.dot(kept, ones, of_kept), tl.dot(skipped, ones, of_skipped)

    total, of_skipped = tl.max(of_kept + of_skipped, 1), tl.max(of_skipped, 1)
    channels = number // 64 * CHANNELS + tl.arange(0, CHANNELS)
    result = (result + of_skipped[:, None] * tl.load(moves + flat_row * DIM + channels)) / total[:, None]
    difference = result - tl.load(exact + (number * heads + head) * DIM + channels)
    tl.store(errors + flat_row * LEVELS + tl.arange(0, LEVELS), tl.sum(difference * difference, 1))
