"""The one pass over k and v, and the moments that it needs."""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr
from attn_vsa._backends.triton.kernels.int8 import magnitudes, rounded, step_for
from attn_vsa._backends.triton.kernels.pooled import HIDDEN, padded
from attn_vsa._backends.triton.kernels.tiles import LOG2_E, gather, kernel, load_tokens, locate, spread_tokens


@triton.jit
def _mean_and_variance(rows: Float, exists: Int) -> tuple[Float, Float]:
    """Values that are not finite count as 0, so they spoil only the rows that they belong to."""
    x, count = rows.to(tl.float32), tl.maximum(tl.sum(exists.to(tl.float32), 0), 1.0)
    x = tl.where(tl.abs(x) < 1e15, x, 0.0)
    mean = tl.sum(x, 0) / count
    return mean, tl.sum(tl.where(exists[:, None], (x - mean) * (x - mean), 0.0), 0) / count


@kernel
def find_moments(
    q: Ptr,
    q_b: Int,
    q_s: Int,
    q_h: Int,
    k: Ptr,
    k_b: Int,
    k_s: Int,
    k_h: Int,
    order: Ptr,
    q_mean: Ptr,
    q_variance: Ptr,
    k_mean: Ptr,
    balance: Ptr,
    queries: Int,
    keys: Int,
    slots: Int,
    heads: Int,
    kv_heads: Int,
    IS_ORDERED: tl.constexpr,
    DIM: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """A program takes one KV head. With `order`, only the keys that it names count."""
    batch, kv_head, _ = locate(1, kv_heads, 1)
    group, channels = heads // kv_heads, tl.program_id(0) * DIM + tl.arange(0, DIM)
    of_group = (kv_head * group + tl.arange(0, SAMPLES) % group)[:, None] * q_h
    tokens = spread_tokens(queries, SAMPLES)
    mean, variance = _mean_and_variance(gather(q + batch * q_b + of_group, q_s, tokens, DIM), tokens >= 0)
    tl.store(q_mean + channels, mean)
    tl.store(q_variance + channels, variance)
    q_sizes = tl.sqrt(variance + mean * mean)

    tokens = tl.load(order + spread_tokens(slots, SAMPLES)) if IS_ORDERED else spread_tokens(keys, SAMPLES)
    mean, variance = _mean_and_variance(gather(k + batch * k_b + kv_head * k_h, k_s, tokens, DIM), tokens >= 0)
    tl.store(k_mean + channels, mean)
    k_sizes = tl.sqrt(variance)

    # A channel that is flat in the sample need not be so elsewhere.
    ratios = (k_sizes + tl.sum(k_sizes, 0) * (0.1 / DIM) + 1e-9) / (q_sizes + tl.sum(q_sizes, 0) * (0.1 / DIM) + 1e-9)
    tl.store(balance + channels, tl.sqrt(ratios))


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
    deviations: Ptr,
    keys: Int,
    blocks: Int,
    text_blocks: Int,
    spacing: Int,
    kv_heads: Int,
    scale: Float,
    COPIES_VALUES: tl.constexpr,
    POOLS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A program gathers one block, quantises its keys, and pools it as `steps.Pooled` describes.

    One video block in `spacing` also leaves its deviations from the pooled key and value, for the covariance.
    """
    batch, head, block = locate(blocks, kv_heads, 1)
    flat_block, channels = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    of_head, within = (batch * kv_heads + head) * DIM + channels, tl.arange(0, 64)[:, None] * DIM + channels
    tokens = load_tokens(order + head * order_h, block * 64, blocks * 64, keys, 64)
    k_tile = gather(k + batch * k_b + head * k_h, k_s, tokens, DIM)
    v_tile = gather(v + batch * v_b + head * v_h, v_s, tokens, DIM)  # compiled away where it is not used
    if COPIES_VALUES:
        tl.store(packed_values + flat_block * (64 * DIM) + within, v_tile)

    centred = tl.where(tokens[:, None] >= 0, k_tile.to(tl.float32) - tl.load(k_mean + of_head), 0.0)
    factors = 1 / tl.load(balance + of_head)
    step = step_for(tl.max(magnitudes(tl.max(magnitudes(centred), 0).to(tl.float32, bitcast=True) * factors), 0))
    tl.store(packed_keys + flat_block * (64 * DIM) + within, rounded(centred * (factors / step)))
    tl.store(scales + flat_block * 4 + tl.arange(0, 4), step)
    if not POOLS:
        return

    tilt = tl.where(tokens >= 0, tl.sum(centred * (tl.load(q_mean + of_head) * scale), 1), -1e30)
    top = tl.max(tilt, 0)
    total = tl.sum(tl.exp(tilt - top), 0)
    weights = tl.exp(tilt - top)[:, None] / total
    key, value = tl.sum(weights * centred, 0), tl.sum(weights * v_tile.to(tl.float32), 0)
    tl.store(pooled_keys + flat_block * DIM + channels, (key * (scale * LOG2_E)).to(pooled_keys.dtype.element_ty))
    tl.store(pooled_values + flat_block * DIM + channels, value.to(pooled_values.dtype.element_ty))

    centred -= key
    variance = tl.sum(tl.sum(weights * centred * centred, 0) * tl.load(q_variance + of_head), 0) * (scale * scale)
    spread = tl.where(variance < 4, variance / 2, 2 * tl.sqrt(variance) - 2)
    entropy = tl.log(total) + tl.sum(tl.sum(weights * (top - tilt)[:, None], 1), 0)
    found = tl.minimum((entropy + 0.75 * spread) * LOG2_E, -HIDDEN / 2)
    tl.store(bias + head * padded(blocks) + block, tl.where(top <= -1e30, HIDDEN, found))

    if block >= text_blocks and (block - text_blocks) % spacing == 0:
        count = tl.cdiv(blocks - text_blocks, spacing)
        own = deviations + (2 * head * count + (block - text_blocks) // spacing) * (64 * DIM) + within
        centred *= weights * (tl.rsqrt(1 + variance / 4) * scale / count)
        tl.store(own, centred.to(deviations.dtype.element_ty))
        tl.store(own + count * (64 * DIM), (v_tile.to(tl.float32) - value).to(deviations.dtype.element_ty))
