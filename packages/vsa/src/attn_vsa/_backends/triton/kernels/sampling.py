"""Measures the error of some rows at every level of density. One kernel takes them against each block, and one mixes."""

import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr
from attn_vsa._backends.triton.kernels.int8 import quantized_queries
from attn_vsa._backends.triton.kernels.pooled import pooled_logits, value_moves
from attn_vsa._backends.triton.kernels.tiles import LOG2_E, NO_TOP, gather, kernel, load_tile, load_tokens, softmax_step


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
    packed_keys: Ptr,
    scales: Ptr,
    balance: Ptr,
    pooled_keys: Ptr,
    bias: Ptr,
    covariance: Ptr,
    q_mean: Ptr,
    outputs: Ptr,
    logits: Ptr,
    moves: Ptr,
    keys: Int,
    blocks: Int,
    heads: Int,
    kv_heads: Int,
    scale: Float,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """A program takes 64 rows, with their channels, against RUN blocks. The scores are INT8, as they will be."""
    GROUPS: tl.constexpr = ROWS // 64
    group, run = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS % tl.cdiv(blocks, RUN)
    head = (tl.program_id(0) // GROUPS // tl.cdiv(blocks, RUN)).to(tl.int64)
    kv_head, first, numbers = head // (heads // kv_heads), run * RUN, group * 64 + tl.arange(0, 64)
    flat_rows, channels = head * ROWS + numbers, tl.arange(0, CHANNELS)
    rows = gather(q + head * q_h, q_s, tl.load(tokens + numbers), DIM)
    q_tile, steps = quantized_queries(rows, balance + kv_head * DIM, DIM)
    steps *= scale * LOG2_E

    # Each block's lse and normalised output.
    v += kv_head * v_h + group * CHANNELS
    columns, lses = tl.arange(0, RUN), tl.zeros([64, RUN], tl.float32)
    for block in range(first, tl.minimum(first + RUN, blocks)):
        flat_block, own = (
            kv_head * blocks + block,
            load_tokens(order + kv_head * order_h, block * 64, blocks * 64, keys, 64),
        )
        k_tile = tl.load(packed_keys + flat_block * (64 * DIM) + tl.arange(0, 64)[:, None] * DIM + tl.arange(0, DIM))
        scores = tl.dot(q_tile, k_tile.T).to(tl.float32) * (steps * tl.load(scales + flat_block * 4))[:, None]
        scores = tl.where(own >= 0, scores, -1e30)
        top = tl.max(scores, 1)
        weights = tl.exp2(scores - top[:, None])
        total = tl.sum(weights, 1)
        output = tl.dot(weights.to(v.dtype.element_ty), gather(v, v_s, own, CHANNELS)) * (1 / total)[:, None]
        tl.store(outputs + (flat_rows[:, None] * blocks + block) * CHANNELS + channels, output.to(v.dtype.element_ty))
        lses = tl.where(columns == block - first, (top + tl.log2(total))[:, None], lses)

    # What stands in for them if they are skipped.
    rows = rows.to(pooled_keys.dtype.element_ty)
    pooled = pooled_logits(
        rows, pooled_keys + kv_head * blocks * DIM, bias + kv_head * blocks, first, blocks, scale, DIM, RUN
    )
    logits += flat_rows[:, None] * 2 * blocks + first + columns
    tl.store(logits, lses, first + columns < blocks)
    tl.store(logits + blocks, pooled, first + columns < blocks)
    if run == 0:
        found = value_moves(
            rows, q_mean + kv_head * DIM, covariance + kv_head * DIM * DIM + group * CHANNELS, DIM, CHANNELS
        )
        tl.store(moves + flat_rows[:, None] * CHANNELS + channels, found)


@kernel
def mix_levels(
    outputs: Ptr,
    logits: Ptr,
    moves: Ptr,
    pooled_values: Ptr,
    scores: Ptr,
    thresholds: Ptr,
    row_blocks: Ptr,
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
) -> None:
    """A program takes one row. A level is a row of its GEMMs, and has each block either exact or pooled."""
    flat_row = tl.program_id(0).to(tl.int64)
    head, number, channels = flat_row // ROWS, flat_row % ROWS, tl.arange(0, CHANNELS)
    first_channel = number // 64 * CHANNELS
    outputs, logits = outputs + flat_row * blocks * CHANNELS, logits + flat_row * 2 * blocks
    pooled_values += head // (heads // kv_heads) * blocks * DIM + first_channel
    scores += (head * tl.cdiv(queries, 64) + tl.load(row_blocks + flat_row)) * blocks
    limits = tl.load(thresholds + head * LEVELS + tl.arange(0, LEVELS))

    top, result = tl.full([LEVELS], NO_TOP, tl.float32), tl.zeros([LEVELS, CHANNELS], tl.float32)
    total, of_skipped = tl.zeros([LEVELS], tl.float32), tl.zeros([LEVELS], tl.float32)
    for start in range(0, blocks, 64):
        columns = start + tl.arange(0, 64)
        is_kept = tl.load(scores + columns, columns < blocks, 0.0) > limits[:, None]
        if_kept = tl.load(logits + columns, columns < blocks, float("-inf"))
        if_skipped = tl.load(logits + blocks + columns, columns < blocks, float("-inf"))
        weights, top, factor = softmax_step(tl.where(is_kept, if_kept, if_skipped), 1.0, top)
        skipped = tl.where(is_kept, 0.0, weights)
        total, of_skipped = total * factor + tl.sum(weights, 1), of_skipped * factor + tl.sum(skipped, 1)
        own = load_tile(outputs, CHANNELS, start, blocks - start, 64, CHANNELS)
        pooled = load_tile(pooled_values, DIM, start, blocks - start, 64, CHANNELS)
        result = tl.dot((weights - skipped).to(own.dtype), own, result * factor[:, None])
        result = tl.dot(skipped.to(pooled.dtype), pooled, result)

    result = (result + of_skipped[:, None] * tl.load(moves + flat_row * CHANNELS + channels)) / total[:, None]
    difference = result - tl.load(exact + (number * heads + head) * DIM + first_channel + channels)
    tl.store(errors + flat_row * LEVELS + tl.arange(0, LEVELS), tl.sum(difference * difference, 1))
