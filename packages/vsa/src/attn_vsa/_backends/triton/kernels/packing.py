"""The one pass over k and v: it gathers each block, quantises its keys, and pools it as `steps.Pooled` describes."""

import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr
from attn_vsa._backends.triton.kernels.int8 import magnitudes, rounded, step_for
from attn_vsa._backends.triton.kernels.tiles import gather, kernel, load_tokens, locate


@kernel
def pack(
    k: Ptr,
    k_b: Int,
    k_s: Int,
    k_h: Int,
    v: Ptr,
    v_b: Int,
    v_s: Int,
    v_h: Int,
    order: Ptr,
    order_h: Int,
    q_mean: Ptr,
    q_variance: Ptr,
    k_mean: Ptr,
    balance: Ptr,
    packed_keys: Ptr,
    scales: Ptr,
    packed_values: Ptr,
    pooled_keys: Ptr,
    pooled_values: Ptr,
    bias: Ptr,
    covariances: Ptr,
    keys: Int,
    blocks: Int,
    text_blocks: Int,
    kv_heads: Int,
    scale: Float,
    COPIES_VALUES: tl.constexpr,
    POOLS: tl.constexpr,
    DIM: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """A program takes RUN blocks of one head, and leaves their share of the covariance."""
    batch, head, first = locate(blocks, kv_heads, RUN)
    flat_head, channels = batch * kv_heads + head, tl.arange(0, DIM)
    k += batch * k_b + head * k_h
    v += batch * v_b + head * v_h
    within = tl.arange(0, 64)[:, None] * DIM + channels
    centre, inverse_balance = (
        tl.load(k_mean + flat_head * DIM + channels),
        1 / tl.load(balance + flat_head * DIM + channels),
    )
    if POOLS:
        mean_query = tl.load(q_mean + flat_head * DIM + channels) * scale
        query_variance = tl.load(q_variance + flat_head * DIM + channels) * (scale * scale)
        covariance = tl.zeros([DIM, DIM], tl.float32)
    for block in range(first, tl.minimum(first + RUN, blocks)):
        flat_block = flat_head * blocks + block
        tokens = load_tokens(order + head * order_h, block * 64, blocks * 64, keys, 64)
        exists = tokens >= 0
        k_tile = tl.where(exists[:, None], gather(k, k_s, tokens, DIM).to(tl.float32) - centre, 0.0)
        if COPIES_VALUES or POOLS:
            v_tile = gather(v, v_s, tokens, DIM)
        if COPIES_VALUES:
            tl.store(packed_values + flat_block * (64 * DIM) + within, v_tile)

        balanced = k_tile * inverse_balance
        step = step_for(tl.max(tl.max(magnitudes(balanced), 1), 0))
        tl.store(packed_keys + flat_block * (64 * DIM) + within, rounded(balanced * (1 / step)))
        tl.store(scales + flat_block * 4 + tl.arange(0, 4), step)

        if POOLS:
            tilt = tl.where(exists, tl.sum(k_tile * mean_query, 1), -1e30)
            tilt -= tl.max(tilt, 0)
            total = tl.sum(tl.exp(tilt), 0)
            weights = tl.exp(tilt) / total
            key, value = tl.sum(weights[:, None] * k_tile, 0), tl.sum(weights[:, None] * v_tile.to(tl.float32), 0)
            tl.store(pooled_keys + flat_block * DIM + channels, key.to(pooled_keys.dtype.element_ty))
            tl.store(pooled_values + flat_block * DIM + channels, value.to(pooled_values.dtype.element_ty))

            k_tile -= key
            variance = tl.sum(weights * tl.sum(k_tile * k_tile * query_variance, 1), 0)
            spread = tl.where(variance < 4, variance / 2, 2 * tl.sqrt(variance) - 2)
            entropy = tl.log(total) - tl.sum(weights * tilt, 0)
            is_empty = tl.load(order + head * order_h + block * 64) < 0
            tl.store(bias + flat_block, tl.where(is_empty, -1e30, entropy + 0.75 * spread))

            damped = weights * tl.where(block < text_blocks, 0.0, tl.rsqrt(1 + variance / 4))
            left = (k_tile * damped[:, None]).to(pooled_keys.dtype.element_ty)
            covariance = tl.dot(left.T, (v_tile.to(tl.float32) - value).to(left.dtype), covariance)
    if POOLS:
        covariances += tl.program_id(0).to(tl.int64) * (DIM * DIM) + channels[:, None] * DIM + channels
        tl.store(covariances, covariance * (scale / (blocks - text_blocks)))
